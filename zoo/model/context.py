"""The inputs and intermediate state of one forward pass, which every block, attention and feed-forward receives."""

from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.interfaces.modules import Block, Part, Position
from zoo.model.attention import AttentionOptions, KeysAndValues, validate_kv_arguments
from zoo.model.cache_protocol import CacheView, State
from zoo.model.convolution import convolve_documents, convolve_with_history
from zoo.model.masked_attention import compute_masked_attention, compute_traced_attention
from zoo.model.masks import compute_distances, compute_mask_within, has_plain_rows
from zoo.model.scope import KVSource, Scope, ScopeState

type MaskedAttentionBackend = Callable[[Context, Tensor, Tensor, Tensor, AttentionOptions], Tensor | None]
"""Called as `(ctx, q, k, v, options)` in place of uncached attention that needs a mask. It returns None to decline."""


@dataclass
class ActivationTrace:
    """The activations that a forward pass records for `Model.trace`."""

    residuals: list[Tensor] = field(default_factory=list)  # the output of each block call
    patterns: list[tuple[Part, Tensor]] = field(default_factory=list)  # the weights of each attention call


class PassState(NamedTuple):
    """How far a cached pass has run. Graph capture uses it to resume the pass in Python."""

    position: Position
    scope: ScopeState
    call_counts: tuple[tuple[Hashable, int], ...]


class Context:
    """One forward pass through one stack.

    Each call of a block receives its own copy, which holds that layer's position part and the tensors that earlier
    layers have shared. Recomputing a block for activation checkpointing therefore sees what the first call saw.
    """

    positions: Tensor
    """Each token's index in its own document, `[batch, time]`. It is 0 at padding."""

    position: Position
    """The position part of the running layer."""

    causal: bool
    """Whether a token attends only to earlier tokens. False in an encoder."""

    real: Tensor | None
    """The padding mask (`attention_mask`), `[batch, time]`: False at padding. None if there is no padding."""

    documents: Tensor | None
    """Each token's document id in a packed row, `[batch, time]`. None if each row is one document."""

    encoded: Tensor | None
    """The encoder's hidden states, `[batch, source, emb_dim]`. None once their keys and values are cached."""

    encoded_real: Tensor | None
    """The encoder's padding mask, `[batch, source]`."""

    cache: CacheView | None
    """The KV cache, during generation."""

    recording: ActivationTrace | None
    """Collects activations, during `Model.trace`."""

    losses: list[Tensor]
    """The auxiliary losses that parts have added."""

    attention_dropout_enabled: bool
    """Whether `attend` applies dropout for parts in training mode."""

    attention_backend: MaskedAttentionBackend | None
    """Replaces masked attention without a cache, such as FlexAttention does in training."""

    memo: dict[Hashable, Any]
    """Values without gradients that all layers of this pass reuse, such as masks."""

    def __init__(
        self,
        positions: Tensor,
        position: Position | None = None,
        causal: bool = True,
        real: Tensor | None = None,
        documents: Tensor | None = None,
        encoded: Tensor | None = None,
        encoded_real: Tensor | None = None,
        cache: CacheView | None = None,
        recording: ActivationTrace | None = None,
        losses: list[Tensor] | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_dropout_enabled: bool = True,
        attention_backend: MaskedAttentionBackend | None = None,
    ) -> None:
        self.positions = positions
        self.position = NO_POSITION if position is None else position
        self.causal = causal
        self.real = real
        self.documents = documents
        self.encoded = encoded
        self.encoded_real = encoded_real
        self.cache = cache
        self.recording = recording
        self.losses = [] if losses is None else losses
        self.attention_dropout_enabled = attention_dropout_enabled
        self.attention_backend = attention_backend
        self.memo = {}
        self._input_ids = input_ids
        self._scope = Scope()

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ASSIGNABLE_ATTRIBUTES:
            raise ZooError(f'cannot assign ctx.{name}. To pass a tensor on, call ctx.set_shared("{name}", tensor).')
        object.__setattr__(self, name, value)

    @property
    def input_ids(self) -> Tensor:
        """The token ids of this pass, `[batch, time]`. Raises `ZooError` if the caller passed only `inputs_embeds`."""
        if self._input_ids is None:
            raise ZooError("a part reads ctx.input_ids, but the model got only inputs_embeds. Pass input_ids too.")
        return self._input_ids

    @property
    def key_positions(self) -> Tensor:
        """The positions of the cached tokens and then of the new ones, `[batch, keys]`."""
        if self.cache is None:
            return self.positions
        if "key_positions" not in self.memo:
            self.memo["key_positions"] = self.cache.compute_key_positions()
        return self.memo["key_positions"]

    @property
    def mask(self) -> Tensor:
        """The attention mask, `[batch, 1, time, keys]`: True where a query may attend. No row is all False."""
        if self.cache is None:
            return self.mask_within
        if "mask" not in self.memo:
            self.memo["mask"] = compute_distances(self.positions, self.key_positions) >= 0
        return self.memo["mask"]

    @property
    def mask_within(self) -> Tensor:
        """The attention mask among this pass's own tokens, `[batch, 1, time, time]`, for recurrent parts."""
        if "mask_within" not in self.memo:
            self.memo["mask_within"] = compute_mask_within(self.positions, self.causal, self.real, self.documents)
        return self.memo["mask_within"]

    def attend(
        self,
        owner: Part,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        *,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        rotate: bool = True,
        value_dim: int | None = None,
        kv_layer: int | None = None,
    ) -> Tensor:
        """Compute softmax(q·k × scale)·v with the position part, the KV cache and the mask applied.

        Args:
            owner: The calling part, which identifies its cache.
            q: Queries, `[batch, heads, time, head_dim]`.
            k: Keys, `[batch, kv_heads, time, head_dim]`, where `kv_heads` divides `heads`. None with `kv_layer`.
            v: Values, `[batch, kv_heads, time, value_dim]`. None with `value_dim` or `kv_layer`.
            window: The sliding window: a query attends to this many tokens, its own included.
            scale: The factor of the scores, 1/√head_dim by default.
            dropout: The dropout rate of the attention weights, applied if `owner` is in training mode.
            softcap: Caps each score as `softcap * tanh(score / softcap)`.
            sinks: One extra logit for each head, `[heads]`, which takes part in the softmax and has no value.
            rotate: False if the caller has already applied `ctx.position.rotate`.
            value_dim: Uses the first `value_dim` channels of `k` as the values, so that they are cached once.
            kv_layer: Reads the keys and values of that layer's latest attention call, and allocates no cache. Layers
                are numbered as in a constructor's `layer` parameter, which `keep_layers` preserves.

        Returns:
            The attention output, `[batch, heads, time, value_dim]`.

        Raises:
            ZooError: If the arguments conflict, or if `kv_layer` has not run or has a shorter window.
        """
        validate_kv_arguments(k, v, value_dim, kv_layer)
        options = self._create_options(owner, q, scale, dropout, window or None, softcap, sinks)
        if kv_layer is not None:
            source = self._scope.get_kv_source(kv_layer, options.window)
            if rotate:  # The source layer has rotated the keys, so one query head stands in for them.
                q, _ = self.position.rotate(q, q[:, :1], self.positions)
            output, _ = self._attend_to_source(owner, q, None, None, source, options)
            return output

        assert k is not None
        if rotate:
            q, k = self.position.rotate(q, k, self.positions)
        if self.cache is None:
            source = KVSource(options.window, None, KeysAndValues(k, k[..., :value_dim] if v is None else v))
        else:
            handle = self.cache.get_kv_handle(owner, k, v, value_dim, options.window)
            source = KVSource(options.window, handle, None)
        output, source = self._attend_to_source(owner, q, k, v, source, options)
        if self._scope.retains_kv:
            self._scope.latest_kv = source
        return output

    def attend_encoder(
        self,
        owner: Part,
        q: Tensor,
        project: Callable[[Tensor], tuple[Tensor, Tensor]],
        *,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Compute cross-attention to the encoder's output.

        `project` maps the encoder's hidden states to keys and values, and runs once for each request. The other
        parameters are those of `attend`.
        """
        if self.encoded_real is None:
            raise ZooError(f"{type(owner).__name__} calls ctx.attend_encoder, but this pass has no encoder output.")
        projected = None if self.encoded is None else project(self.encoded)
        options = self._create_options(owner, q, scale, dropout)
        if self.cache is not None:
            handle = self.cache.store_cross_attention_kv(owner, projected)
            if self.recording is None and not options.dropout:
                output = self.cache.run_cross_attention_backend(handle, q, self.encoded_real, options)
                if output is not None:
                    return output
            projected = self.cache.read_cross_attention_kv(handle, self.encoded_real.shape[1])
        assert projected is not None
        k, v = projected
        mask = self.encoded_real[:, None, None]
        return compute_traced_attention(self, owner, q, k, v, mask, options)

    def causal_conv1d(self, owner: Part, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute a causal depthwise convolution over time, which skips padding and stops at document boundaries.

        Args:
            owner: The calling part. During generation, the cache keeps the last inputs of each of its calls.
            x: The input, `[batch, time, channels]`.
            weight: The filters, `[channels, kernel_size]`. The last tap multiplies the current token.
            bias: Added to the output, `[channels]`.

        Returns:
            A tensor with the shape and dtype of `x`.
        """
        if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != x.shape[2]:
            raise ZooError(
                "ctx.causal_conv1d requires x [batch, time, channels] and weight [channels, kernel_size], "
                f"got x {list(x.shape)} and weight {list(weight.shape)}."
            )
        if self.cache is None:
            positions = None if has_plain_rows(self.real, self.documents) else self.positions
            output = convolve_documents(x, weight, positions, self.real)
        else:
            history_shape = (weight.shape[1] - 1, x.shape[2])
            dtype = x.dtype
            state = self.cache.load_state(
                (owner, "convolution"), lambda rows: {"history": torch.zeros(rows, *history_shape, dtype=dtype)}
            )
            output, state["history"] = convolve_with_history(x, weight, state["history"], self.real)
        if bias is not None:
            output = output + bias
        return output.to(x.dtype)

    def state(self, owner: Part) -> State:
        """Return the recurrent state of `owner` for these rows, as its `new_state` declares it.

        Each invocation of `owner.forward` has its own state, and repeated calls within it return one dict. Tensors
        that are assigned to the dict, or changed in place, are there in the next pass. Without a cache, the state
        starts as `new_state` returns it, and rows may be padded or packed, as `mask_within` shows.
        """
        states = self._scope.states
        if owner not in states:
            if self.cache is None:
                initial_state = owner.new_state(len(self.positions))
                states[owner] = {name: tensor.to(self.positions.device) for name, tensor in initial_state.items()}
            else:
                states[owner] = self.cache.load_state(owner, owner.new_state)
        return states[owner]

    def set_shared(self, name: str, tensor: Tensor) -> None:
        """Make `tensor` available to later layers of this pass. It is not cached for the next pass."""
        self._scope.shared[name] = tensor

    def get_shared(self, name: str) -> Tensor | None:
        """Return the tensor that was last shared as `name` in this pass, or None if there is none."""
        return self._scope.shared.get(name)

    def add_loss(self, loss: Tensor) -> None:
        """Add a scalar to the training loss."""
        self.losses.append(loss)

    # The core calls the next methods. Parts do not.

    def enter_stack(self, position: Position, kv_source_layers: Container[int] | None) -> None:
        """Start a stack. Only layers in `kv_source_layers` retain their keys and values; None means all layers."""
        self.position = position
        self._scope.kv_source_layers = kv_source_layers
        self._scope.finished_calls = None
        # Computed outside the blocks, so that a recomputed block saves the same tensors as its first call.
        self._scope.stack_bias = (position, _compute_bias(position, self.positions, lambda: self.key_positions))

    def exit_stack(self) -> None:
        """End a stack, and write its recurrent state back to the cache."""
        self._scope.finished_calls = self._scope.block_calls
        self._scope.block_calls = []
        if self.cache is not None:
            self.cache.store_states()

    def enter_block(self, block: Block) -> Context:
        """Return the context of one call of `block`."""
        block_ctx = object.__new__(Context)
        vars(block_ctx).update(vars(self))
        block_ctx._scope = self._scope.create_block_scope(block)
        if block_ctx._scope.is_recomputation:
            block_ctx.losses = []
        layer_position = getattr(block, "layer_position", None)
        if layer_position is not None:
            block_ctx.position = layer_position
        return block_ctx

    def exit_block(self, block_ctx: Context, output: Tensor) -> None:
        """Take over what a block has shared, and leave `block_ctx` ready for a recomputation."""
        self._scope.merge_block_scope(block_ctx._scope)
        if self.recording is not None and self._scope.layer_index is None:
            self.recording.residuals.append(output)
        block_ctx.losses = []
        block_ctx.rewind_block()

    def rewind_block(self) -> None:
        """Discard what the running block has shared, so that it can run again on this context."""
        self._scope.reset_variables()

    def enter_invocation(self, owner: Part) -> None:
        """Start an invocation of `owner.forward`, whose first `state` call then gets the next state."""
        self._scope.states.pop(owner, None)

    def get_pass_state(self) -> tuple[PassState, dict[str, Tensor]]:
        """Return a cached pass's progress, which can be compared with `==`, and its shared tensors."""
        assert self.cache is not None
        state = PassState(self.position, self._scope.get_state(), tuple(self.cache.call_counts.items()))
        return state, dict(self._scope.shared)

    def set_pass_state(self, state: PassState, shared: dict[str, Tensor]) -> None:
        """Continue from what `get_pass_state` returned."""
        assert self.cache is not None
        self.position = state.position
        self._scope.set_state(state.scope)
        self._scope.shared = dict(shared)
        self.cache.call_counts = dict(state.call_counts)

    def list_layer_dependencies(self) -> tuple[list[str], list[int]]:
        """Return the names that this pass has shared, and the layers whose keys and values other layers have read."""
        return sorted(self._scope.shared), sorted(set(self._scope.kv_reads))

    def _create_options(
        self,
        owner: Part,
        q: Tensor,
        scale: float | None,
        dropout: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> AttentionOptions:
        if sinks is not None and sinks.shape != (q.shape[1],):
            raise ZooError(f"ctx.attend requires sinks of shape [heads] = [{q.shape[1]}], got {list(sinks.shape)}.")
        if not (owner.training and self.attention_dropout_enabled):
            dropout = 0.0
        return AttentionOptions(scale or q.shape[-1] ** -0.5, window, softcap or None, sinks, dropout)

    def _attend_to_source(
        self, owner: Part, q: Tensor, k: Tensor | None, v: Tensor | None, source: KVSource, options: AttentionOptions
    ) -> tuple[Tensor, KVSource]:
        """Store `k` and `v` in `source` and attend to it. Return the output and the updated source."""
        if source.tensors is not None:
            bias = self._get_bias(source.tensors.positions)
            return compute_masked_attention(self, owner, q, source.tensors, options, bias), source
        assert self.cache is not None
        if self.recording is None and not options.dropout:
            output = self.cache.run_attention_backend(source.handle, q, k, v, options, self._get_bias(None))
            if output is not None:
                return output, source
        keys, values, key_positions = self.cache.update_kv(source.handle, k, v, q.shape[2])
        tensors = KeysAndValues(keys.to(q.dtype), values.to(q.dtype), key_positions)
        output = compute_masked_attention(self, owner, q, tensors, options, self._get_bias(key_positions))
        return output, KVSource(source.window, source.handle, tensors)

    def _get_bias(self, key_positions: Tensor | None) -> Tensor | None:
        """Return the running layer's position bias. `key_positions=None` means `self.key_positions`."""
        if key_positions is not None:
            return _compute_bias(self.position, self.positions, lambda: key_positions)
        stack_position, stack_bias = self._scope.stack_bias
        if self.position is stack_position:
            return stack_bias
        return _compute_bias(self.position, self.positions, lambda: self.key_positions)


NO_POSITION = Position()
ASSIGNABLE_ATTRIBUTES = frozenset({*Context.__annotations__, "_input_ids", "_scope"})


def _compute_bias(position: Position, positions: Tensor, get_key_positions: Callable[[], Tensor]) -> Tensor | None:
    if type(position).bias is Position.bias:
        return None
    return position.bias(positions, get_key_positions())
