"""Computes losses from the logits of a few tokens at a time. A whole batch's logits can be larger than the model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from zoo.model.transformer import Transformer

# The number of logits in a chunk, on a CPU and without gradients.
LOGITS = 6_500_000
TRAINING_CHUNK_FACTOR = 4  # Each chunk computes a gradient of the whole head, so fewer chunks are faster.
ACCELERATOR_CHUNK_FACTOR = 16
COMPILED_CHUNK_LOGITS = 2**31  # A compiled loss stores no float32 copy of the logits.

type LogitReducer = Callable[[Tensor, slice], Tensor]


def iterate_logit_chunks(model: Transformer, hidden: Tensor) -> Iterator[tuple[Tensor, slice]]:
    """Yield float32 logits `[rows, vocab]` for `hidden` `[tokens, emb_dim]`, each with its slice of the tokens."""
    for rows in _split_rows(model, len(hidden), _get_chunk_logit_count(hidden)):
        yield _compute_logits(model, hidden[rows]), rows


def sum_over_logits(model: Transformer, hidden: Tensor, reduce: LogitReducer) -> Tensor:
    """Return the sum of `reduce(logits, rows)` over chunks of tokens, holding one chunk's logits at a time.

    Gradients reach `hidden`, the head, and every tensor that `reduce` closes over. If such a tensor was computed by
    the model's layers with gradients enabled, the logits of all chunks are kept until the backward pass.

    Args:
        model: The model whose head computes the logits.
        hidden: The head's input, `[tokens, emb_dim]`.
        reduce: Receives float32 logits `[rows, vocab]` and their slice of the tokens, and returns a scalar.
    """
    total = hidden.new_zeros((), dtype=torch.float32)
    if not torch.is_grad_enabled():
        return sum((reduce(logits, rows) for logits, rows in iterate_logit_chunks(model, hidden)), total)
    if torch.compiler.is_compiling():
        return _sum_with_recomputation(model, hidden, reduce)
    return _sum_with_early_backward(model, hidden, reduce)


def _sum_with_early_backward(model: Transformer, hidden: Tensor, reduce: LogitReducer) -> Tensor:
    """Backpropagate through each chunk at once, so that its logits are neither kept nor recomputed."""
    head_parameters = set(model.head.parameters())
    total = hidden.new_zeros((), dtype=torch.float32)
    hidden_gradient = torch.zeros_like(hidden)
    leaf_gradients: dict[Tensor, Tensor] = {}

    for rows in _split_rows(model, len(hidden), TRAINING_CHUNK_FACTOR * _get_chunk_logit_count(hidden)):
        chunk = hidden[rows].detach().requires_grad_()
        loss = reduce(_compute_logits(model, chunk), rows)
        leaves = [leaf for leaf in _find_leaf_tensors(loss) if leaf is not chunk]
        captured_leaves = set(leaves) - head_parameters
        if captured_leaves and not captured_leaves.isdisjoint(_find_leaf_tensors(hidden)):
            # An early backward pass would run through the model's layers once for each chunk.
            total = total + reduce(_compute_logits(model, hidden[rows]), rows)
            continue

        total = total + loss.detach()
        if loss.requires_grad:
            # The graph of a tensor that `reduce` closes over is needed again for the next chunk.
            gradients = torch.autograd.grad(loss, [chunk, *leaves], retain_graph=True, materialize_grads=True)
            hidden_gradient[rows] = gradients[0]
            _accumulate_gradients(leaf_gradients, leaves, gradients[1:])
            del gradients
        del loss

    gradients = (hidden_gradient, *leaf_gradients.values())
    return total + _PrecomputedGradients.apply(gradients, hidden, *leaf_gradients)


def _accumulate_gradients(totals: dict[Tensor, Tensor], leaves: list[Tensor], gradients: tuple[Tensor, ...]) -> None:
    for leaf, gradient in zip(leaves, gradients, strict=True):
        totals[leaf] = totals[leaf] + gradient if leaf in totals else gradient


class _PrecomputedGradients(torch.autograd.Function):
    """A scalar zero whose gradients with respect to `inputs` are the given `gradients`."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Tensor, ...], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * scale for gradient in ctx.saved_tensors)


def _find_leaf_tensors(output: Tensor) -> list[Tensor]:
    """Return the leaf tensors that require gradients and on which `output` depends."""
    leaves = []
    pending_nodes: list[Any] = [output.grad_fn]
    visited_nodes = {None}
    while pending_nodes:
        node = pending_nodes.pop()
        if node not in visited_nodes:
            visited_nodes.add(node)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            pending_nodes += [next_node for next_node, _ in node.next_functions]
    return leaves


def _sum_with_recomputation(model: Transformer, hidden: Tensor, reduce: LogitReducer) -> Tensor:
    """The form that torch.compile can trace. With several chunks, the backward pass recomputes their logits."""

    def compute_chunk_loss(rows: slice) -> Tensor:
        return reduce(_compute_logits(model, hidden[rows]), rows)

    if len(hidden) * model.variant["vocab_size"] <= COMPILED_CHUNK_LOGITS:
        return compute_chunk_loss(slice(0, len(hidden)))
    chunks = _split_rows(model, len(hidden), COMPILED_CHUNK_LOGITS)
    return torch.stack([checkpoint(compute_chunk_loss, rows, use_reentrant=False) for rows in chunks]).sum()


def _compute_logits(model: Transformer, hidden: Tensor) -> Tensor:
    return model.head(hidden[None]).squeeze(0).float()


def _get_chunk_logit_count(hidden: Tensor) -> int:
    return LOGITS if hidden.is_cpu else LOGITS * ACCELERATOR_CHUNK_FACTOR


def _split_rows(model: Transformer, token_count: int, logit_count: int) -> list[slice]:
    """Return slices of a multiple of 64 tokens, each with about `logit_count` logits."""
    row_count = max(logit_count // model.variant["vocab_size"] // 64, 1) * 64
    return [slice(start, start + row_count) for start in range(0, token_count, row_count)]
