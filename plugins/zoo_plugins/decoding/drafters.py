"""Drafters for speculative decoding: n-gram lookup, the model's own int8 weights, and a smaller model."""

from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import psutil
import torch
import torch.nn.functional as F

import zoo
from zoo.plugin_api import Int8DraftWeights, ModelRunner, SequenceInput
from zoo_plugins.options import Count

MIN_WEIGHT_BYTES = 60e6  # Below this, a step's overhead outweighs its memory traffic.
SHORT_LOOKAHEAD, LONG_LOOKAHEAD = 2, 5  # Only two lengths, since each needs its own graph.
ID_BYTES = array("I").itemsize
MAX_DRAFT_SLOTS = 16
MAX_UNCACHED_TOKENS = 16  # A slot that lacks no more of a sequence is taken to be that sequence's.


class NgramDrafter(zoo.Drafter):
    """Finds the last few tokens earlier in the text, and proposes the tokens that followed them there."""

    def __init__(self, *, longest: Count = 4, shortest: Count = 2) -> None:
        self.longest = longest
        self.shortest = shortest

    def propose(self, draft: zoo.Draft) -> list[int]:
        return self.find_continuation([*draft.source_ids, *draft.token_ids], draft.limit)

    def find_continuation(self, token_ids: list[int], count: int) -> list[int]:
        """Return `count` tokens from after the latest longest match, or none if there is no match."""
        text = array("I", token_ids).tobytes()  # A search in bytes runs at every step in microseconds.
        for size in range(min(self.longest, len(token_ids) - 1), self.shortest - 1, -1):
            suffix = text[-size * ID_BYTES :]
            start = text.rfind(suffix, 0, len(text) - ID_BYTES)
            while start > 0 and start % ID_BYTES:  # The match begins inside an id.
                start = text.rfind(suffix, 0, start + len(suffix) - 1)
            if start >= 0:
                # The continuation repeats if it reaches the end of the text, as a loop in the text would.
                return list(islice(cycle(token_ids[start // ID_BYTES + size :]), count))
        return []


class SelfDrafter(zoo.Drafter):
    """Drafts with an int8 copy of the model's linear layers, which has a quarter of float32's bytes to read."""

    def __init__(self, target: zoo.Model, draft_weights: Int8DraftWeights) -> None:
        self.model = target
        self.draft_weights = draft_weights
        self.ngram_drafter = NgramDrafter()
        self.weights_are_amortized = True  # Only `pays` clears it, so a caller who chose this drafter gets the copy.
        self.text_is_repeating = False  # Whether the last n-gram lookahead was right. It affects only speed.

    def pays(self, remaining: int) -> bool:
        weights = self.draft_weights
        weights.eligible_token_count += 1
        expected_count = weights.eligible_token_count + remaining
        self.weights_are_amortized = weights.is_built or expected_count > weights.break_even_token_count
        return self._has_suitable_size

    def propose(self, draft: zoo.Draft) -> list[int]:
        if self._is_quantized:  # Lower-precision weights would be no faster, or be accepted too rarely.
            return NgramDrafter(shortest=3).propose(draft)
        if not self.weights_are_amortized:  # Few steps are captured yet, so a wrong draft costs more.
            return NgramDrafter(shortest=4).propose(draft)
        draft_ids: list[int] = []
        with (
            self.draft_weights.override_weights(),
            suppress(zoo.ZooError),
        ):  # A position with no allowed token ends the draft.
            while len(draft_ids) < draft.limit:
                # Where the text repeats itself, one draft pass verifies several n-gram tokens.
                ngram_ids = self._look_ahead(draft.token_ids + draft_ids, draft.limit - len(draft_ids) - 1)
                logits = draft.run(draft_ids + ngram_ids, len(ngram_ids) + 1)
                for row, ngram_id in zip(logits, [*ngram_ids, None], strict=True):
                    draft_ids.append(draft.choose(row, draft.token_ids + draft_ids))
                    if draft_ids[-1] != ngram_id:
                        break
                if ngram_ids:
                    self.text_is_repeating = ngram_id is None
        return draft_ids

    def _look_ahead(self, token_ids: list[int], max_count: int) -> list[int]:
        count = LONG_LOOKAHEAD if self.text_is_repeating and max_count >= LONG_LOOKAHEAD else SHORT_LOOKAHEAD
        return self.ngram_drafter.find_continuation(token_ids, count) if count <= max_count else []

    @cached_property
    def _is_quantized(self) -> bool:
        return any(isinstance(module, zoo.Packed) for module in self.model.modules())

    @cached_property
    def _has_suitable_size(self) -> bool:
        weight_bytes = sum(tensor.nbytes for tensor in self.model.tensors().values())
        needs_memory = not (self.draft_weights.is_built or self._is_quantized)
        fits_in_memory = not needs_memory or psutil.virtual_memory().available > weight_bytes / 2
        return weight_bytes > MIN_WEIGHT_BYTES and fits_in_memory


class ModelDrafter(zoo.Drafter):
    """Drafts with a smaller `model` that has the same tokenizer, until a token's probability is below `confidence`."""

    example_options = {"model": "gpt-tiny"}

    def __init__(self, target: zoo.Model, *, model: Any, confidence: float = 0.3) -> None:
        if not isinstance(model, zoo.Model):
            model = zoo.load(model, device=target.device, dtype=target.dtype, registry=target.registry)
        if model.tokenizer.fingerprint() != target.tokenizer.fingerprint():
            raise ValueError(f"the draft model {model.variant.name} has another tokenizer than the target model.")
        if (model.encoder is None) != (target.encoder is None):
            raise ValueError(f"the draft model {model.variant.name} must have an encoder only if the target has one.")
        self.runner = ModelRunner(model)
        self.confidence = confidence
        self.target_vocab_size = target.variant["vocab_size"]
        self.slot_indices: list[int] = []  # The least recently used comes first.

    def propose(self, draft: zoo.Draft) -> list[int]:
        variant = self.runner.model.variant
        token_ids = list(draft.token_ids)
        required_length = max(len(token_ids) + draft.limit, len(draft.source_ids))
        if required_length > variant["context_length"] or max(token_ids) >= variant["vocab_size"]:
            return []
        slot_index = self._find_slot(token_ids, draft.source_ids)
        with suppress(zoo.ZooError):  # A position with no allowed token ends the draft.
            for _ in range(draft.limit):
                logits = self.runner.run([SequenceInput(slot_index, token_ids)])[0][0]
                logits = F.pad(logits, (0, self.target_vocab_size - len(logits)), value=-torch.inf)
                token_id = draft.choose(logits, token_ids)
                token_ids.append(token_id)
                if logits.softmax(-1)[token_id] < self.confidence or token_id >= variant["vocab_size"]:
                    break
        return token_ids[len(draft.token_ids) :]

    def _find_slot(self, token_ids: list[int], source_ids: Sequence[int]) -> int:
        """Return the slot that this sequence used last, so that the sequences of a batch do not evict each other."""
        slot_manager = self.runner.slot_manager
        for slot_index in self.slot_indices:
            has_same_source = slot_manager.slots[slot_index].source_ids == source_ids
            if has_same_source and slot_manager.count_uncached_tokens(slot_index, token_ids) <= MAX_UNCACHED_TOKENS:
                self.slot_indices.remove(slot_index)
                break
        else:
            if len(self.slot_indices) >= MAX_DRAFT_SLOTS:
                slot_manager.free_slot(self.slot_indices.pop(0))
            slot_index = slot_manager.allocate_slot(token_ids, source_ids)
        self.slot_indices.append(slot_index)
        return slot_index
