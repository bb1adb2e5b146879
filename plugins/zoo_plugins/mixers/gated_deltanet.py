"""Gated DeltaNet (Yang et al., 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo
from zoo_plugins.mixers.base import ConvolutionalMixer
from zoo_plugins.mixers.group_norm import GroupRMSNorm
from zoo_plugins.mixers.recurrence import create_decay_parameters, run_recurrence
from zoo_plugins.options import Count, Positive


class GatedDeltaNet(ConvolutionalMixer):
    """Linear attention whose fixed-size memory decays, and is overwritten by the delta rule (Qwen3.5).

    `n_key_heads` defaults to `n_heads`, `n_value_heads` to `n_key_heads`, and `key_dim` and `value_dim` to `head_dim`.
    """

    supports_graph_capture = True

    def __init__(
        self,
        emb_dim: int,
        n_heads: int,
        head_dim: int,
        causal: bool = True,
        drop_rate: float = 0.0,
        *,
        n_key_heads: Count | None = None,
        n_value_heads: Count | None = None,
        key_dim: Count | None = None,
        value_dim: Count | None = None,
        kernel_size: Count = 4,
        conv_activation: zoo.Factory[zoo.Activation] = "silu",  # type: ignore[assignment]
        eps: Positive = 1e-6,
    ) -> None:
        n_key_heads = n_key_heads or n_heads
        n_value_heads = n_value_heads or n_key_heads
        if n_value_heads % n_key_heads:
            raise ValueError(f"n_value_heads={n_value_heads} is not a multiple of n_key_heads={n_key_heads}.")
        key_dim = key_dim or head_dim
        value_dim = value_dim or head_dim
        key_width = n_key_heads * key_dim
        value_width = n_value_heads * value_dim
        super().__init__(causal, 2 * key_width + value_width, kernel_size, bias=False)
        self.n_key_heads = n_key_heads
        self.n_value_heads = n_value_heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.qkv_widths = (key_width, key_width, value_width)
        self.qkv = nn.Linear(emb_dim, sum(self.qkv_widths), bias=False)
        self.conv_activation = conv_activation()
        self.beta = nn.Linear(emb_dim, n_value_heads, bias=False)
        self.dt = nn.Linear(emb_dim, n_value_heads, bias=False)
        self.A_log, self.dt_bias = create_decay_parameters(n_value_heads)
        self.gate = nn.Linear(emb_dim, value_width, bias=False)
        self.norm = GroupRMSNorm(value_dim, eps)
        self.out = nn.Linear(value_width, emb_dim, bias=False)
        self.out_dropout = nn.Dropout(drop_rate)

    def new_state(self, slots: int) -> dict[str, Tensor]:
        return {"memory": torch.zeros(slots, self.n_value_heads, self.key_dim, self.value_dim, dtype=torch.float32)}

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        qkv = self.conv_activation(self.apply_convolution(self.qkv(x), ctx))
        q, k, v = qkv.float().split_with_sizes(self.qkv_widths, dim=-1)
        q = normalize_length(q.unflatten(-1, (-1, self.key_dim))) * self.key_dim**-0.5
        k = normalize_length(k.unflatten(-1, (-1, self.key_dim)))  # [batch, time, key_heads, key_dim]
        v = v.unflatten(-1, (-1, self.value_dim))  # [batch, time, value_heads, value_dim]
        beta = self.beta(x).float().sigmoid()  # [batch, time, value_heads]
        log_decay = -self.A_log.float().exp() * F.softplus(self.dt(x).float() + self.dt_bias)

        state = ctx.state(self)
        head_outputs, state["memory"] = run_recurrence(ctx, state["memory"], q, k, v, log_decay, beta)

        output = self.norm(head_outputs).flatten(2) * F.silu(self.gate(x))
        return self.out_dropout(self.out(output.to(x.dtype)))


def normalize_length(x: Tensor) -> Tensor:
    """Return `x` with unit L2 norm along the last dimension."""
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
