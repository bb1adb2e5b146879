"""Measures a decode step's FLOPs and cache requests, by running the model's own parts without weights."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.errors import ZooError, describe_exception
from zoo.generation.slot_manager import SlotManager
from zoo.inspection.flop_counter import count_flops
from zoo.model.assembly import build_meta_model
from zoo.model.attention import AttentionOptions, KeysAndValues
from zoo.model.backbone import Backbone
from zoo.model.cache_protocol import State, StateFactory
from zoo.model.context import Context
from zoo.model.transformer import Transformer


class KVLayout(NamedTuple):
    """The cache of one attention call."""

    bytes_per_token: int
    value_dim: int
    window: int | None = None


@dataclass
class DecodeStep:
    """What one token costs."""

    flops: float = 0.0  # with the context half full
    self_attention: list[KVLayout] = field(default_factory=list)
    cross_attention: list[KVLayout] = field(default_factory=list)
    state_bytes: int = 0


def measure_decode_step(model: Transformer, dtype: torch.dtype) -> DecodeStep:
    """Return what one token costs with activations of `dtype`. A model with an encoder also encodes one token.

    This runs a weightless copy of the variant, so `model` may be on any device, and its hooks do not fire.

    Raises:
        ZooError: If a part fails in the forward pass.
    """
    meta_model = build_meta_model(Transformer, model.variant, model.registry).eval()
    supports_kv_cache = SlotManager(meta_model).supports_kv_cache
    key_counts = {name: stack.settings["context_length"] // 2 for name, stack in model.variant.stacks.items()}
    try:
        if supports_kv_cache:
            step = _measure_cached_step(meta_model, dtype, key_counts)
        else:
            step = DecodeStep(_extrapolate_flops(meta_model, meta_model.decoder, dtype, key_counts["decoder"]))
        if meta_model.encoder is not None:
            step.flops += _extrapolate_flops(meta_model, meta_model.encoder, dtype, key_counts["encoder"])
    except Exception as error:
        raise ZooError(f"{model.variant.name}: a forward pass failed: {describe_exception(error)}") from error
    return step


class MeasuringCacheView:
    """A `CacheView` for one token, which stores nothing and adds each request to a `DecodeStep`."""

    def __init__(self, step: DecodeStep, key_counts: dict[str, int]) -> None:
        self.call_counts: dict[Hashable, int] = {}
        self._step = step
        self._key_counts = key_counts

    def compute_key_positions(self) -> Tensor:
        return torch.zeros(1, 1, dtype=torch.long)

    def get_kv_handle(
        self, owner: Hashable, k: Tensor, v: Tensor | None, value_dim: int | None, window: int | None
    ) -> KVLayout:
        if v is None:
            layout = KVLayout(k.nbytes, value_dim or 0, window)
        else:
            layout = KVLayout(k.nbytes + v.nbytes, v.shape[-1], window)
        self._step.self_attention.append(layout)
        return layout

    def run_attention_backend(
        self,
        handle: KVLayout,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        options: AttentionOptions,
        bias: Tensor | None,
    ) -> Tensor:
        key_count = self._key_counts["decoder"]
        return self._count_attention(handle, q, min(key_count, options.window or key_count))

    def store_cross_attention_kv(self, owner: Hashable, projected: tuple[Tensor, Tensor] | None) -> KVLayout:
        assert projected is not None
        k, v = projected
        layout = KVLayout(k.nbytes + v.nbytes, v.shape[-1])
        self._step.cross_attention.append(layout)
        return layout

    def run_cross_attention_backend(
        self, handle: KVLayout, q: Tensor, source_mask: Tensor, options: AttentionOptions
    ) -> Tensor:
        return self._count_attention(handle, q, self._key_counts["encoder"])

    def update_kv(self, handle: KVLayout, k: Tensor | None, v: Tensor | None, time: int) -> KeysAndValues:
        raise AssertionError("run_attention_backend accepts every call")

    def read_cross_attention_kv(self, handle: KVLayout, source_length: int) -> tuple[Tensor, Tensor]:
        raise AssertionError("run_cross_attention_backend accepts every call")

    def load_state(self, owner: Hashable, create_state: StateFactory) -> State:
        state = create_state(1)
        self._step.state_bytes += sum(tensor.nbytes for tensor in state.values())
        return state

    def store_states(self) -> None:
        pass

    def _count_attention(self, layout: KVLayout, q: Tensor, key_count: int) -> Tensor:
        _, head_count, _, key_dim = q.shape
        self._step.flops += 2 * head_count * key_count * (key_dim + layout.value_dim)
        return q.new_zeros(*q.shape[:3], layout.value_dim)


def _measure_cached_step(model: Transformer, dtype: torch.dtype, key_counts: dict[str, int]) -> DecodeStep:
    step = DecodeStep()
    view = MeasuringCacheView(step, key_counts)
    matmul_flops = _count_pass_flops(model, model.decoder, dtype, token_count=1, cache=view)
    step.flops += matmul_flops
    return step


def _extrapolate_flops(model: Transformer, backbone: Backbone, dtype: torch.dtype, key_count: int) -> float:
    """Return the FLOPs per token of an uncached pass of `key_count` tokens, which are linear in that count."""
    at_two, at_four = (_count_pass_flops(model, backbone, dtype, count, cache=None) / count for count in (2, 4))
    flops_per_key = max((at_four - at_two) / 2, 0)
    return at_two + flops_per_key * (key_count - 2)


def _count_pass_flops(
    model: Transformer, backbone: Backbone, dtype: torch.dtype, token_count: int, cache: MeasuringCacheView | None
) -> float:
    ids = torch.zeros(1, token_count, dtype=torch.long)
    is_decoder = backbone is model.decoder
    ctx = Context(torch.arange(token_count)[None], causal=is_decoder, cache=cache, input_ids=ids)
    if is_decoder and model.encoder is not None:
        ctx.encoded = torch.zeros(1, token_count, model.variant["emb_dim"], dtype=dtype)
        ctx.encoded_real = torch.ones(1, token_count, dtype=torch.bool)
    with count_flops(model, dtype) as counter:
        hidden_states = backbone(model.embedding(ids), ctx)
        if is_decoder:
            model.head(hidden_states)
    return counter.total_flops
