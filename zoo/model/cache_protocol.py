"""What a `Context` needs from a KV cache. The generation engine implements it."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from torch import Tensor

from zoo.model.attention import AttentionOptions, KeysAndValues

type State = dict[str, Tensor]
type StateFactory = Callable[[int], State]  # maps a row count to the initial state of that many rows
type KVHandle = Any  # hashable; identifies the cached keys and values of one attention call


class CacheView(Protocol):
    """The cache as one forward pass sees it: one cached sequence for each row of the batch.

    The n-th request of an `owner` in a pass always gets the same storage, so a part that runs twice has two caches.
    """

    call_counts: dict[Hashable, int]
    """How many requests each owner has made in this pass."""

    def compute_key_positions(self) -> Tensor:
        """Return the positions of the cached and the new tokens, `[batch, keys]`."""

    def get_kv_handle(
        self, owner: Hashable, k: Tensor, v: Tensor | None, value_dim: int | None, window: int | None
    ) -> KVHandle:
        """Return the cache entry of `owner`'s next attention call. With `v=None`, values are `k[..., :value_dim]`."""

    def run_attention_backend(
        self,
        handle: KVHandle,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        options: AttentionOptions,
        bias: Tensor | None,
    ) -> Tensor | None:
        """Store `k` and `v`, if given, and return causal attention over the cached tokens.

        Returns None, having stored nothing, if no backend supports these arguments.
        """

    def update_kv(self, handle: KVHandle, k: Tensor | None, v: Tensor | None, time: int) -> KeysAndValues:
        """Store `k` and `v`, if given, and return the cached and the `time` new keys and values."""

    def store_cross_attention_kv(self, owner: Hashable, projected: tuple[Tensor, Tensor] | None) -> KVHandle:
        """Store the encoder's `projected` keys and values, if given, for `owner`'s next cross-attention call."""

    def run_cross_attention_backend(
        self, handle: KVHandle, q: Tensor, source_mask: Tensor, options: AttentionOptions
    ) -> Tensor | None:
        """Return cross-attention to a source that is padded on the right, or None if no backend supports it."""

    def read_cross_attention_kv(self, handle: KVHandle, source_length: int) -> tuple[Tensor, Tensor]:
        """Return the stored keys and values of the encoder's output."""

    def load_state(self, owner: Hashable, create_state: StateFactory) -> State:
        """Return the recurrent state of `owner`'s next invocation."""

    def store_states(self) -> None:
        """Write the current contents of every state from `load_state` back to the cache."""
