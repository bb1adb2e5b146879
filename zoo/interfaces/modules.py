"""Base classes of the parts that a model is assembled from."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar

from torch import Tensor, nn

lazy from zoo.registry.part_config import PartConfig

# Overriding one of these methods cannot change what a forward pass executes.
METHODS_OUTSIDE_FORWARD = frozenset({"__init__", "init_weights", "adopt", "splits", "new_state", "extra_repr"})


class Part(nn.Module):
    """A module of a model. It holds weights, and no state that changes between calls."""

    stepwise: bool = True
    """Whether the part supports the KV cache.

    It does if tokens interact only through `ctx.attend`, `ctx.causal_conv1d` and `ctx.state`. If any part of a
    decoder sets this to False, the engine recomputes the whole sequence for each token.
    """

    supports_graph_capture: bool = False
    """Whether decode steps may replay the part from a captured graph instead of calling `forward`.

    True promises that `forward` never branches on a tensor's value, and reads only its arguments, its own tensors and
    its own immutable attributes. A subclass that overrides `forward`, or a method that `forward` may call, does not
    inherit the promise.
    """

    active_share: float = 1.0
    """The fraction of the part's linear weights that one token uses, for the FLOPs in `zoo show`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declaring_class = next(base for base in cls.__mro__ if "supports_graph_capture" in vars(base))
        if cls.supports_graph_capture and _overrides_forward_code(cls, declaring_class):
            cls.supports_graph_capture = False
        if cls.new_state is not Part.new_state and getattr(cls.forward, "marked_forward", None) is not cls.forward:
            cls.forward = _mark_invocations(cls.forward)

    @property
    def choice(self) -> PartConfig:
        """The registered name and the options that the part was built with."""
        return vars(self)["zoo_origin"].choice

    @property
    def options(self) -> dict[str, Any]:
        """The part's options. An option left at None takes the value of the attribute of that name, if any."""
        return {name: vars(self).get(name) if value is None else value for name, value in self.choice.options.items()}

    def init_weights(self) -> None:
        """Initialize tensors. This runs after the variant's `init` has filled the linear and embedding weights."""

    def adopt(self, old: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the state dict of the part that this one replaces.

        Args:
            old: The replaced part's pretrained tensors, keyed by their names inside that part.

        Returns:
            The tensors to load, keyed by their names inside this part.
        """
        return old

    def splits(self) -> dict[str, str]:
        """Return the tensor-parallel plan of the part's linear layers, by name. Other layers are replicated.

        "outputs" shards a layer column-wise: each process holds a slice of the channels until a row-wise layer,
        "inputs", sums them. "outputs, joined" and "inputs, cut" shard only the weight, and keep activations whole.
        """
        return {}

    def new_state(self, slots: int) -> dict[str, Tensor]:
        """Return a recurrent part's initial state, as tensors of shape `[slots, ...]`. See `Context.state`."""
        return {}


def _overrides_forward_code(subclass: type, base: type) -> bool:
    """Return whether `subclass` replaces a method or property of `base` that a forward pass may execute."""
    for name in set(dir(base)) - METHODS_OUTSIDE_FORWARD:
        member = inspect.getattr_static(base, name)
        is_code = inspect.isfunction(member) or isinstance(member, property | staticmethod | classmethod)
        if is_code and name != "__annotate_func__" and inspect.getattr_static(subclass, name) is not member:
            return True
    return False


def _mark_invocations(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a recurrent part's `forward` so that the context gives each invocation its own state."""

    @wraps(forward)
    def invoke_forward(self: Part, *args: Any, **kwargs: Any) -> Any:
        if type(self).forward is invoke_forward:  # A call through super() continues the same invocation.
            for argument in (*args, *kwargs.values()):
                if hasattr(argument, "enter_invocation"):
                    argument.enter_invocation(self)
        return forward(self, *args, **kwargs)

    invoke_forward.marked_forward = invoke_forward  # type: ignore[attr-defined]  # `wraps` would copy a plain flag
    return invoke_forward


class Embedding(Part):
    """Called as `(ids)`. Maps token ids `[batch, time]` to vectors `[batch, time, emb_dim]`.

    A tied head shares its `weight`, of shape `[vocab_size, emb_dim]`.
    """


class LayerInputs(Part):
    """Called as `(x, ctx)` on the embedding's output, before the stack. Returns nothing.

    It computes extra inputs for the layers, such as per-layer embeddings of `ctx.input_ids`, and publishes them with
    `ctx.set_shared`.
    """


class Position(Part):
    """Encodes token order, through any of three methods. `positions` are `[batch, time]`.

    A stack has one position part. A layer may replace it with a part that does not override `embed`.
    """

    length_thresholds: Sequence[int] = ()
    """Sequence lengths past which `rotate` changes for all positions, as in LongRoPE.

    The engine recomputes a sequence's KV cache when its length first exceeds one of them.
    """

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        """Return the stack's input `x`, `[batch, time, emb_dim]`, with position information added."""
        return x

    def rotate(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return queries and keys, `[batch, heads, time, head_dim]`, transformed before the keys are cached."""
        return q, k

    def bias(self, query_positions: Tensor, key_positions: Tensor) -> Tensor | None:
        """Return the bias of the attention scores, broadcastable to `[batch, heads, time, keys]`."""
        return None


class Norm(Part):
    """Called as `(x)`. Normalizes each vector of `[..., emb_dim]` independently, and keeps shape and dtype."""


class Activation(Part):
    """Called as `(x)`. Transforms each position independently, and keeps shape and dtype."""


class Attention(Part):
    """Called as `(x, ctx)`. Mixes positions, and returns the shape of `x`, `[batch, time, emb_dim]`.

    `ctx.attend` applies the position part, the KV cache and the mask. A part that mixes positions in another way must
    obey `ctx.mask`. A part that is not `stepwise` is still correct, but the engine recomputes the whole sequence for
    each token.
    """

    stepwise = False
    """Whether the part supports the KV cache. An attention part must declare it."""

    reads_encoder: ClassVar[bool] = False
    """Whether this is cross-attention, which reads the encoder's output through `ctx.attend_encoder`."""

    applies: ClassVar[tuple[str, ...]] = ("rotate", "bias")
    """The methods of the position part that it applies; `ctx.attend` applies both.

    Assembly rejects a position part that needs a method which no layer applies.
    """


class FeedForward(Part):
    """Called as `(x, ctx)`. Transforms each position independently, and returns the shape of `x`."""


class Block(Part):
    """Called as `(x, ctx)`. Connects norms, attention, feed-forward and residuals, and returns the shape of `x`.

    Create the attention's norm first and the feed-forward's norm second, so that pretrained weights load into them.
    """

    final_norm: ClassVar[bool] = True
    """Whether a stack of these blocks ends in a norm, unless the variant sets `final_norm`."""

    def __call__(self, x: Any, ctx: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` and the hooks on this call's own copy of `ctx`."""
        if ctx is None:
            return super().__call__(x, ctx, *args, **kwargs)
        block_ctx = ctx.enter_block(self)
        output = super().__call__(x, block_ctx, *args, **kwargs)
        ctx.exit_block(block_ctx, output)
        return output


class Stack(Part):
    """Called as `(x, ctx, blocks)`. Runs the blocks between the position embedding and the final norm.

    It may call `block(x, ctx)` in any order and any number of times, and returns the shape of `x`. Each call of a
    block has its own KV cache and recurrent state, so the calls must be the same in every forward pass.
    """

    is_sequential: ClassVar[bool] = False
    """Whether it only calls each block once, in order, on the previous block's output.

    Pipeline parallelism requires this, because each process runs a slice of the blocks.
    """


class Head(Part):
    """Called as `(x)`. Maps each vector of `[..., emb_dim]` to logits."""

    out: nn.Linear
    """The projection to the vocabulary."""

    tied: ClassVar[bool] = False
    """Whether `out.weight` is the embedding's weight. Assembly creates and maintains the tie."""
