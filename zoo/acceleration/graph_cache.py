"""Everything that is derived from a model to decode faster, and discarded when the model changes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from zoo.acceleration.capture import GraphRunner
from zoo.acceleration.decode_costs import DecodeCostTable
from zoo.acceleration.draft_weights import Int8DraftWeights
from zoo.acceleration.model_snapshot import ModelSnapshot, are_samples_equal
from zoo.model.transformer import Transformer


class DecodeGraphCache:
    """The captured graphs and the draft weights of one model, shared by all its engines.

    Attributes:
        snapshot: The model as of the last validation.
        version: Changes whenever validation finds that the model has changed.
        graphs: The graphs that were captured for `snapshot`.
        cost_table: Recent durations of a lone sequence's decode steps and drafts.
        acceptance_rate: The latest estimate of how often the default drafter's tokens are accepted.
        idle_kv_caches: The KV cache of the last finished engine on a GPU, if any. CUDA graphs hold its addresses.
    """

    snapshot: ModelSnapshot
    graphs: GraphRunner

    def __init__(self) -> None:
        self.version = 0
        self.draft_weights = Int8DraftWeights()
        self.cost_table = DecodeCostTable()
        self.acceptance_rate = 0.9
        self.idle_kv_caches: list[Any] = []
        self._inplace_edit_count = 0
        self._weight_samples: list[Tensor] = []
        self._lock = threading.Lock()
        self._graph_lock = threading.Lock()
        self._active_step_count = 0
        self._training_modules: list[nn.Module] = []

    def __reduce__(self) -> tuple[Any, ...]:  # A copied or pickled model starts with an empty cache.
        return DecodeGraphCache, ()

    @contextmanager
    def validate_model(self, model: Transformer) -> Iterator[None]:
        """Discard what no longer matches `model`, and keep the model in eval mode until the last thread exits."""
        with self._lock:
            self._active_step_count += 1
        try:
            with self._lock:
                self._update_snapshot(model)
            yield
        finally:
            with self._lock:
                self._active_step_count -= 1
                while self._active_step_count == 0 and self._training_modules:
                    vars(self._training_modules.pop())["training"] = True

    def validate_weight_samples(self, model: Transformer) -> None:
        """Discard the draft weights if an edit through `.data` since the last call has changed a sampled byte."""
        samples = self.snapshot.sample_weights()
        if self._weight_samples and not are_samples_equal(samples, self._weight_samples):
            self._discard_derived_weights(model)
        self._weight_samples = samples

    @property
    def overrides_train_mode(self) -> bool:
        """Whether a module is in eval mode only until `validate_model` exits."""
        return bool(self._training_modules)

    def take_idle_kv_cache(self) -> Any:
        """Remove and return the idle KV cache, or return None."""
        with self._lock:
            return self.idle_kv_caches.pop() if self.idle_kv_caches else None

    def _update_snapshot(self, model: Transformer) -> None:
        if not (self.version and self.snapshot.matches_model(model)):
            for module in model.modules():
                if module.training and module is not model:
                    vars(module)["training"] = False
                    self._training_modules.append(module)
            if not (self.version and self.snapshot.matches_model(model)):
                self._take_snapshot(model)
        if (edit_count := self.snapshot.count_inplace_edits()) != self._inplace_edit_count:
            self._inplace_edit_count = edit_count
            self._discard_derived_weights(model)

    def _take_snapshot(self, model: Transformer) -> None:
        self.snapshot = ModelSnapshot(model)
        self.graphs = GraphRunner(self.snapshot, model.device, model.dtype, self._graph_lock)
        self.cost_table = DecodeCostTable()
        self._inplace_edit_count = self.snapshot.count_inplace_edits()
        self._discard_derived_weights(model)

    def _discard_derived_weights(self, model: Transformer) -> None:
        """Handle new weight values. The other graphs read the weights in place, so they stay valid."""
        self.version += 1
        self._weight_samples = []
        self.idle_kv_caches = []
        self.draft_weights.reset_weights(getattr(model.head, "out", None))
        self.graphs.discard_draft_graphs()


def get_graph_cache(model: Transformer) -> DecodeGraphCache:
    """Return the captured graphs and draft weights of `model`, which live as long as it does."""
    return vars(model).get("graph_cache") or vars(model).setdefault("graph_cache", DecodeGraphCache())
