"""The gated linear recurrence behind Mamba-2 and Gated DeltaNet.

Each head keeps a matrix `memory`, `[key_dim, value_dim]`, and updates it once for each token:

    memory = decay · memory
    update = v                                (Mamba-2)
    update = beta · (v − k @ memory)          (the delta rule, which replaces the value stored under k)
    memory = memory + outer(k, update)
    output = q @ memory

Decoding runs these lines as written. Prefill and training compute a chunk of tokens at a time with matrix
multiplications, so time and memory are linear in the sequence length.
"""

import math

import torch
from torch import Tensor, nn

import zoo

CHUNK_SIZE = 64


def create_decay_parameters(head_count: int) -> tuple[nn.Parameter, nn.Parameter]:
    """Return `A_log` and `dt_bias` as Mamba-2 initializes them: rates in [1, 16] and time steps in [0.001, 0.1]."""
    rates = torch.rand(head_count) * 15 + 1
    time_steps = 0.001 * torch.exp(torch.rand(head_count) * math.log(100))
    inverse_softplus = time_steps.expm1().log()
    return nn.Parameter(rates.log()), nn.Parameter(inverse_softplus)


def run_recurrence(
    ctx: zoo.Context, memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the outputs, `[batch, time, heads, value_dim]`, and the memory after the last token. All are float32.

    Args:
        ctx: The forward pass. Padding leaves the memory unchanged, and the first token of a document clears it.
        memory: `[batch, heads, key_dim, value_dim]`.
        q: `[batch, time, key_heads, key_dim]`. Each key head serves `heads / key_heads` consecutive heads.
        k: `[batch, time, key_heads, key_dim]`.
        v: `[batch, time, heads, value_dim]`.
        log_decay: `[batch, time, heads]`, at most 0.
        beta: `[batch, time, heads]`, the write strength of the delta rule, or None to add `v` unchanged.
    """
    time, head_count = v.shape[1:3]
    if k.shape[2] != head_count:
        q = q.repeat_interleave(head_count // q.shape[2], dim=2)
        k = k.repeat_interleave(head_count // k.shape[2], dim=2)
    if ctx.documents is not None:
        log_decay = log_decay.masked_fill(ctx.positions[..., None] == 0, -torch.inf)
    if ctx.real is not None:
        log_decay = log_decay.masked_fill(~ctx.real[..., None], 0.0)
        k = k.masked_fill(~ctx.real[..., None, None], 0.0)

    sequences = [q, k, v, log_decay[..., None]]
    if beta is not None:
        sequences.append(beta[..., None])
    sequences = [sequence.transpose(1, 2) for sequence in sequences]  # [batch, heads, time, width]
    if time == 1:
        output, memory = _run_token(memory, *sequences)
        return output.transpose(1, 2), memory
    outputs = []
    for chunk in zip(*(sequence.split(CHUNK_SIZE, dim=2) for sequence in sequences), strict=True):
        output, memory = _run_chunk(memory, *chunk)
        outputs.append(output)
    return torch.cat(outputs, dim=2).transpose(1, 2), memory


def _run_token(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    memory = memory * log_decay.exp()
    update = v if beta is None else beta * (v - k @ memory)
    memory = torch.addcmul(memory, k.mT, update)
    return q @ memory, memory


def _run_chunk(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    # decay[i, j] is the product of the decays of tokens j + 1 to i. Summing each span separately, instead of
    # subtracting two cumulative sums, keeps it accurate and lets a document boundary be minus infinity.
    time = log_decay.shape[2]
    decay = log_decay.expand(-1, -1, -1, time).tril(-1).cumsum(2).exp().tril()  # [batch, heads, time, time]
    memory_decay = log_decay.cumsum(2).exp()  # [batch, heads, time, 1]

    update = v
    if beta is not None:
        # Each update depends on the chunk's earlier updates, which is a unit lower triangular linear system.
        system = beta * decay * (k @ k.mT)
        right_side = beta * (v - memory_decay * (k @ memory))
        update = torch.linalg.solve_triangular(system, right_side, upper=False, unitriangular=True)

    output = memory_decay * (q @ memory) + (decay * (q @ k.mT)) @ update
    memory = memory_decay[:, :, -1:] * memory + (decay[:, :, -1:] * k.mT) @ update
    return output, memory
