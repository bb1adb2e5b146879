"""Runs a model on growing sequences, and computes only what the KV cache does not hold."""

import time
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from zoo.acceleration.capture import GraphRunner
from zoo.acceleration.graph import CacheTensors
from zoo.acceleration.graph_cache import DecodeGraphCache, get_graph_cache
from zoo.acceleration.graph_inputs import DecodeStep, copy_to_device, create_host_tensor, round_up_batch_size
from zoo.acceleration.recorder import StaleGraphError
from zoo.generation.cache_view import BatchCacheView
from zoo.generation.kv_cache import WINDOW_MARGIN_TOKENS, AttentionBackend, KVCache
from zoo.generation.prefill import Prefill
from zoo.generation.prefix import compute_common_prefix_length
from zoo.generation.sequence_input import SequenceInput
from zoo.generation.slot_manager import Slot, SlotManager
from zoo.interfaces.modules import Attention
from zoo.kernels.cuda_target import is_cuda_fast_path_enabled, supports_triton
from zoo.model.context import Context
from zoo.model.transformer import Transformer
lazy from zoo.kernels.cuda_attention import compute_cuda_attention, supports_cuda_attention

MAX_DECODE_BATCH_TOKENS = {"cpu": 64, "cuda": 1024}  # In a larger pass, a graph would save a small share of the time.
MAX_DECODE_TOKENS_PER_ROW = WINDOW_MARGIN_TOKENS
MIN_LENGTH_BUCKET = 128
HEADROOM_TOKENS = 256  # Growing a long cache copies all of it, so it also makes room for the first output tokens.
MAX_RESERVED_LENGTH = 2048  # A GPU reserves up to this capacity in advance, because growth invalidates its graphs.


class ModelRunner:
    """Runs prefill eagerly, and decode steps from captured graphs. It belongs to one thread.

    Args:
        model: The model.
        max_length: The most tokens that a slot may hold. The default is the model's context length.

    Attributes:
        slot_manager: Allocates the slots that `SequenceInput` names.
        compiles: Whether decode steps go through `torch.compile`.
    """

    def __init__(self, model: Transformer, max_length: int | None = None) -> None:
        self.model = model
        self.compiles = False
        self.graph_cache = get_graph_cache(model)
        self.slot_manager = SlotManager(model)
        if max_length is not None:
            self.slot_manager.max_length = max_length
        self.model_version: Hashable = None  # Changes when the cached keys and values no longer match the model.
        self._cache_layout: Hashable = None
        self._cache_description: tuple[Hashable, CacheTensors, Hashable] = (None, {}, None)
        self._pass_count = 0
        self._is_drafting = False
        self._overrides_train_mode = False

    @property
    def device(self) -> torch.device:
        """The device of the KV cache and of the logits."""
        return self.slot_manager.cache.device

    @property
    def uses_cuda_graphs(self) -> bool:
        """Whether decode steps replay CUDA graphs, which need few distinct shapes and a cache at fixed addresses."""
        return self.device.type == "cuda" and (self.compiles or is_cuda_fast_path_enabled())

    @property
    def has_observers(self) -> bool:
        """Whether the model has a hook or a patched method."""
        return self.graph_cache.snapshot.has_observers

    @property
    def runs_python_modules(self) -> bool:
        """Whether a forward pass may run code whose result depends on arbitrary Python state."""
        return self.has_observers or bool(self.graph_cache.snapshot.python_modules)

    @property
    def supports_default_speculation(self) -> bool:
        """Whether drafts are cheap to undo, invisible to hooks, and verified with a plain step's exact arithmetic."""
        return (
            self.device.type == "cpu"
            and self.slot_manager.supports_kv_cache
            and not self.slot_manager.is_recurrent
            and not self.has_observers
            and self.graph_cache.graphs.is_available
        )

    @property
    def supports_lookahead(self) -> bool:
        """Whether the device works asynchronously, so that a step can be queued before the last one has ended."""
        return self.uses_cuda_graphs

    @property
    def sampling_graphs(self) -> GraphRunner | None:
        """The runner that replays token selection. On a CPU, selection is a few large kernels and needs no graph."""
        return self.graph_cache.graphs if self.uses_cuda_graphs else None

    def run(self, sequences: list[SequenceInput]) -> list[Tensor]:
        """Return the logits of each sequence, `[logit_count, vocab]`, in float32 on the CPU."""
        with self.validate_model():
            logits = self.compute_logits(sequences).cpu()
        return list(logits.split([sequence.logit_count for sequence in sequences]))

    @contextmanager
    def validate_model(self, may_have_changed: bool = True) -> Iterator[None]:
        """Discard what a change to the model has made stale. Inside, the model is in eval mode without gradients.

        Args:
            may_have_changed: False skips the comparison, if no code that could change the model has run since the last.
        """
        compares = may_have_changed or self._overrides_train_mode
        with self.graph_cache.validate_model(self.model) if compares else nullcontext(), torch.no_grad():
            self._overrides_train_mode = self.graph_cache.overrides_train_mode
            self._update_model_version()
            yield

    def compute_logits(self, sequences: list[SequenceInput]) -> Tensor:
        """Return the float32 logits of all sequences on the device, `[total logit_count, vocab]`.

        Call it inside `validate_model`.
        """
        self._pass_count += 1
        slot_manager = self.slot_manager
        for slot_index, token_ids, logit_count in sequences:
            slot_manager.truncate_cache(slot_index, token_ids[: len(token_ids) - logit_count], len(token_ids))
        if self._is_decode_step(sequences):
            try:
                return self._run_decode_step(sequences)
            except StaleGraphError:
                if slot_manager.is_recurrent:  # Some layers may have stored their new state.
                    for sequence in sequences:
                        slot_manager.truncate_cache(sequence.slot_index, [])
        prefill = Prefill(self.model, slot_manager, self._reserve_capacity)
        return prefill.compute_logits(sequences, saves_snapshots=not self._is_drafting)

    def queue_decode_step(self, slot_indices: list[int], token_ids: Tensor) -> Tensor | None:
        """Add one token, still on the device, to each slot. Return the logits, or None if that needs the host.

        The caller appends each token to its slot's `token_ids` once it knows it.
        """
        slots = [self.slot_manager.slots[slot_index] for slot_index in slot_indices]
        crosses_threshold = any(len(slot.token_ids) in self.slot_manager.length_thresholds for slot in slots)
        if crosses_threshold or self.runs_python_modules or not self._fits_decode_step(len(slots), 1):
            return None
        try:
            return self._run_graph(slot_indices, token_ids[:, None])
        except StaleGraphError:
            for slot_index in slot_indices:
                self.slot_manager.truncate_cache(slot_index, [])
            return None

    @contextmanager
    def rollback_on_exit(self, slot_index: int, token_ids: list[int]) -> Iterator[None]:
        """Afterwards, treat what passes inside add to the slot beyond `token_ids` as not cached."""
        slot_manager = self.slot_manager
        cached_length = compute_common_prefix_length(slot_manager.slots[slot_index].token_ids, token_ids)
        if slot_manager.is_recurrent:
            slot_manager.truncate_cache(slot_index, token_ids[:cached_length])
            slot_manager.save_snapshot(slot_index)
        pass_count = self._pass_count
        self._is_drafting = True
        try:
            yield
        finally:
            self._is_drafting = False
            if self._pass_count != pass_count:
                slot_manager.truncate_cache(slot_index, token_ids[:cached_length])

    def _update_model_version(self) -> None:
        device_type = self.device.type
        autocast_dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
        version = (self.graph_cache.version, autocast_dtype)
        if version == self.model_version:
            return
        self.model_version = version
        self.slot_manager.invalidate_prefix_cache()
        mixers = [module for module in self.graph_cache.snapshot.modules if isinstance(module, Attention)]
        layout = (self.model.device, self.model.dtype, *mixers)
        if layout != self._cache_layout or self.slot_manager.active_slot_count == 0:
            self._replace_cache(keeps_tensors=self._cache_layout is None and autocast_dtype is None)
            self._cache_layout = layout

    def _replace_cache(self, keeps_tensors: bool) -> None:
        """Give the slots an empty cache. With `keeps_tensors`, a GPU reuses the memory that its graphs address."""
        device = self.model.device
        cache = KVCache(device)
        if device.type == "cuda" and self.uses_cuda_graphs:
            if is_cuda_fast_path_enabled() and supports_triton(device):
                cache.backend = AttentionBackend(supports_cuda_attention, compute_cuda_attention)
            if keeps_tensors:
                cache = self.graph_cache.take_idle_kv_cache() or cache
                weakref.finalize(self, _keep_idle_cache, weakref.ref(self.graph_cache), self.graph_cache.graphs, cache)
        old_manager = self.slot_manager
        self.slot_manager = SlotManager(self.model, cache)
        self.slot_manager.max_length = old_manager.max_length
        self.slot_manager.expected_length = old_manager.expected_length
        self.slot_manager.slots = [
            Slot(source_ids=slot.source_ids, is_active=slot.is_active) for slot in old_manager.slots
        ]

    def _fits_decode_step(self, row_count: int, token_count: int) -> bool:
        max_token_count = MAX_DECODE_BATCH_TOKENS.get(self.device.type, 0)
        fits = 0 < token_count <= MAX_DECODE_TOKENS_PER_ROW and row_count * token_count <= max_token_count
        return fits and self.slot_manager.supports_kv_cache

    def _is_decode_step(self, sequences: list[SequenceInput]) -> bool:
        """Return whether every row adds the same few tokens to a cached sequence, and needs all their logits."""
        token_count = sequences[0].logit_count
        slots = self.slot_manager.slots
        for slot_index, token_ids, logit_count in sequences:
            cached_length = len(slots[slot_index].token_ids)
            if cached_length == 0 or logit_count != token_count or len(token_ids) - cached_length != token_count:
                return False
        return self._fits_decode_step(len(sequences), token_count)

    def _run_decode_step(self, sequences: list[SequenceInput]) -> Tensor:
        start_time = time.perf_counter()
        warmup_count = self.graph_cache.graphs.warmup_count
        token_count = sequences[0].logit_count
        slot_indices = [sequence.slot_index for sequence in sequences]
        new_ids = [sequence.token_ids[-token_count:] for sequence in sequences]
        if token_count > 1 and self.slot_manager.is_recurrent and not self._is_drafting:
            for slot_index in slot_indices:  # Some of the tokens may be rejected drafts.
                self.slot_manager.save_snapshot(slot_index)
        logits = self._run_graph(slot_indices, create_host_tensor(new_ids))
        for slot_index, token_ids in zip(slot_indices, new_ids, strict=True):
            self.slot_manager.slots[slot_index].token_ids += token_ids
        if len(sequences) == 1 and not self._is_drafting:
            costs = self.graph_cache.cost_table.get_costs(len(sequences[0].token_ids) - token_count)
            is_warmup = self.graph_cache.graphs.warmup_count != warmup_count
            costs.record_step(token_count, time.perf_counter() - start_time, is_warmup)
        return logits

    def _run_graph(self, slot_indices: list[int], token_ids: Tensor) -> Tensor:
        """Return the logits, `[batch × time, vocab]`, for the new `token_ids`, which are `[batch, time]`."""
        model = self.model
        device = self.device
        row_count, token_count = token_ids.shape
        slots = self.slot_manager.slots
        pads_batch = (self.uses_cuda_graphs or self.compiles) and not self.runs_python_modules
        if pads_batch and (padding_count := round_up_batch_size(row_count) - row_count):
            # Copies of the last row fill the graph's batch. They write the same values to the same slot.
            slot_indices = slot_indices + slot_indices[-1:] * padding_count
            token_ids = torch.cat([token_ids, token_ids[-1:].expand(padding_count, -1)])
        cached_lengths = [len(slots[slot_index].token_ids) for slot_index in slot_indices]
        width = self._reserve_capacity(max(cached_lengths) + token_count)
        cache = self.slot_manager.cache
        mapping = np.array([slot_indices, cached_lengths, [cache.capacity] * len(slot_indices)]).T.copy()
        inputs = [token_ids, torch.from_numpy(mapping[:, 1:2] + np.arange(token_count)), torch.from_numpy(mapping)]
        if model.encoder is not None:
            source_lengths = np.array([len(slots[slot_index].source_ids) for slot_index in slot_indices])
            inputs.append(torch.from_numpy(np.arange(cache.source_capacity) < source_lengths[:, None]))

        def create_context(ids: Tensor, positions: Tensor, slot_mapping: Tensor, *source_mask: Tensor) -> Context:
            view = BatchCacheView.from_slot_mapping(cache, slot_mapping, width)
            return Context(positions, cache=view, input_ids=ids, encoded_real=next(iter(source_mask), None))

        def create_eager_context() -> Context:
            ctx = create_context(*[copy_to_device(tensor, device) for tensor in inputs])
            if self.runs_python_modules:  # Their masks have the real key count.
                ctx.cache = BatchCacheView(cache, slot_indices, cached_lengths, [token_count] * len(slot_indices))
            return ctx

        def run_model(ctx: Context) -> Tensor:
            return model.head(model.run_decoder(ctx)).float()

        cache_tensors, cache_key = self._describe_cache()
        # A slice that covers a whole axis leaves no trace in a graph, so such a width needs a graph of its own.
        width_key = (width, cache.capacity)
        step = DecodeStep(inputs, create_context, create_eager_context, run_model, cache_tensors, cache_key, width_key)
        logits = self.graph_cache.graphs.run_step(step, self.compiles)
        return logits[:row_count].flatten(0, 1)

    def _reserve_capacity(self, length: int) -> int:
        """Make room for `length` tokens in each slot. Return the key count of a static step, a bucket of `length`."""
        slot_manager = self.slot_manager
        slot_count = len(slot_manager.slots)
        max_length = max(slot_manager.max_length, length)
        width = min(_round_up_length(length), max_length)
        capacity = width
        if self.uses_cuda_graphs or self.compiles:
            slot_count = round_up_batch_size(slot_count)
            reserved_length = max(length, min(slot_manager.expected_length, MAX_RESERVED_LENGTH))
            if reserved_length > slot_manager.cache.capacity:
                width = min(2 ** (max(reserved_length, MIN_LENGTH_BUCKET) - 1).bit_length(), max_length)
            else:
                width = slot_manager.cache.capacity
            capacity = width
        elif length > max(slot_manager.cache.capacity, HEADROOM_TOKENS):
            planned_length = max(length, min(slot_manager.expected_length, length + HEADROOM_TOKENS))
            capacity = min(_round_up_length(planned_length), max_length)
        slot_manager.cache.reserve_capacity(slot_count, capacity)
        return width

    def _describe_cache(self) -> tuple[CacheTensors, Hashable]:
        """Return the cache's tensors, and what a graph assumes of them."""
        cache = self.slot_manager.cache
        if self._cache_description[0] != (cache, cache.version):
            tensors = cache.get_tensors()
            if self.device.type == "cuda":
                key = hash(tuple((tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors.values()))
            else:
                key = hash(tuple(tensor.dtype for tensor in tensors.values()))
            self._cache_description = ((cache, cache.version), tensors, key)
        return self._cache_description[1:]


def _round_up_length(length: int) -> int:
    """Round up to a multiple of `MIN_LENGTH_BUCKET`, or of a quarter of the power of two below a longer length."""
    granularity = max(MIN_LENGTH_BUCKET, 2 ** ((length - 1).bit_length() - 3))
    return length + -length % granularity


def _keep_idle_cache(get_owner: weakref.ref[DecodeGraphCache], graphs: GraphRunner, cache: KVCache) -> None:
    graph_cache = get_owner()
    if graph_cache is not None and graph_cache.graphs is graphs:
        graph_cache.idle_kv_caches[:] = [cache]
