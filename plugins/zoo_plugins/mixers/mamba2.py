"""Mamba-2 (Dao and Gu, 2024)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import zoo
from zoo_plugins.mixers.base import ConvolutionalMixer
from zoo_plugins.mixers.group_norm import GroupRMSNorm
from zoo_plugins.mixers.recurrence import create_decay_parameters, run_recurrence
from zoo_plugins.options import Count, NonNegative, Positive


class Mamba2(ConvolutionalMixer):
    """A selective state space model with one input-dependent decay for each head.

    `ssm_head_dim` defaults to `head_dim`, and `n_ssm_heads` to twice `n_heads`. The heads share B and C in `n_groups`
    groups. `output_norm` places an RMSNorm after the output gate, before it, or nowhere. The time step is clamped to
    `min_time_step` and `max_time_step`. Falcon-H1 sets `input_multiplier`, and `projection_multipliers` for the gate,
    the values, B, C and the time step.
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
        n_ssm_heads: Count | None = None,
        ssm_head_dim: Count | None = None,
        state_dim: Count = 64,
        n_groups: Count = 1,
        kernel_size: Count = 4,
        conv_activation: zoo.Factory[zoo.Activation] = "silu",  # type: ignore[assignment]
        conv_bias: bool = True,
        in_bias: bool = False,
        out_bias: bool = False,
        output_norm: Literal["after_gate", "before_gate", "none"] = "after_gate",
        eps: Positive = 1e-5,
        min_time_step: NonNegative = 0.0,
        max_time_step: Positive | None = None,
        input_multiplier: Positive = 1.0,
        projection_multipliers: tuple[Positive, Positive, Positive, Positive, Positive] | None = None,
    ) -> None:
        n_ssm_heads = n_ssm_heads or 2 * n_heads
        if n_ssm_heads % n_groups:
            raise ValueError(f"n_ssm_heads={n_ssm_heads} is not a multiple of n_groups={n_groups}.")
        if max_time_step is not None and max_time_step < min_time_step:
            raise ValueError(f"max_time_step={max_time_step} is below min_time_step={min_time_step}.")
        ssm_head_dim = ssm_head_dim or head_dim
        value_width = n_ssm_heads * ssm_head_dim
        conv_widths = (value_width, n_groups * state_dim, n_groups * state_dim)
        super().__init__(causal, sum(conv_widths), kernel_size, conv_bias)
        self.n_ssm_heads = n_ssm_heads
        self.ssm_head_dim = ssm_head_dim
        self.state_dim = state_dim
        self.conv_widths = conv_widths
        self.projection_widths = (value_width, *conv_widths, n_ssm_heads)
        self.output_norm = output_norm
        self.time_step_range = (min_time_step, max_time_step)
        self.input_multiplier = input_multiplier
        self.projection_multipliers = projection_multipliers
        self.in_proj = nn.Linear(emb_dim, sum(self.projection_widths), bias=in_bias)
        self.conv_activation = conv_activation()
        self.A_log, self.dt_bias = create_decay_parameters(n_ssm_heads)
        self.D = nn.Parameter(torch.ones(n_ssm_heads))
        self.norm = nn.Identity() if output_norm == "none" else GroupRMSNorm(value_width, eps, n_groups)
        self.out = nn.Linear(value_width, emb_dim, bias=out_bias)
        self.out_dropout = nn.Dropout(drop_rate)

    def new_state(self, slots: int) -> dict[str, Tensor]:
        return {"memory": torch.zeros(slots, self.n_ssm_heads, self.state_dim, self.ssm_head_dim, dtype=torch.float32)}

    def forward(self, x: Tensor, ctx: zoo.Context) -> Tensor:  # [batch, time, emb_dim]
        gate, *conv_inputs, dt = self.project_input(x)
        conv_outputs = self.conv_activation(self.apply_convolution(torch.cat(conv_inputs, dim=-1), ctx))
        values, B, C = conv_outputs.float().split_with_sizes(self.conv_widths, dim=-1)
        values = values.unflatten(-1, (-1, self.ssm_head_dim))  # [batch, time, heads, ssm_head_dim]
        B = B.unflatten(-1, (-1, self.state_dim))  # [batch, time, groups, state_dim]
        C = C.unflatten(-1, (-1, self.state_dim))
        dt = F.softplus(dt.float() + self.dt_bias).clamp(*self.time_step_range)  # [batch, time, heads]
        log_decay = -self.A_log.float().exp() * dt

        state = ctx.state(self)
        head_outputs, state["memory"] = run_recurrence(
            ctx, state["memory"], q=C, k=B, v=values * dt[..., None], log_decay=log_decay
        )
        output = (head_outputs + self.D[:, None] * values).flatten(2)

        if self.output_norm == "before_gate":
            output = self.norm(output) * F.silu(gate)
        else:
            output = self.norm(output * F.silu(gate))
        return self.out_dropout(self.out(output.to(x.dtype)))

    def project_input(self, x: Tensor) -> list[Tensor]:
        """Return the gate, the values, B, C and the time step, each `[batch, time, width]`."""
        if self.input_multiplier != 1:
            x = x * self.input_multiplier
        projections = list(self.in_proj(x).split_with_sizes(self.projection_widths, dim=-1))
        for index, multiplier in enumerate(self.projection_multipliers or ()):
            projections[index] = projections[index] * multiplier
        return projections
