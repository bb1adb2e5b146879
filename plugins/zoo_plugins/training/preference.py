"""Trainers that learn from pairs of a chosen and a rejected answer."""

import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import zoo
from zoo.plugin_api import ExampleEncoder, parse_preference
from zoo_plugins.options import Positive

SIDES = ("chosen", "rejected")
CHUNK_TOKENS = 256  # whose logits exist at once


class DPO(zoo.Trainer):
    """Direct preference optimization: favors `chosen` over `rejected` more than the initial model does.

    The loss of a row is `-logsigmoid(beta * margin)`. The margin is how much the log-probability of `chosen` has risen
    from the initial model's, minus that of `rejected`. A higher `beta` keeps the model closer to the initial one.
    """

    uses_dropout = False  # it would add noise to the margin
    example_rows = [{"prompt": f"{number} + 1 =", "chosen": f" {number + 1}", "rejected": " 0"} for number in range(8)]

    def __init__(self, model: zoo.Model, lora: bool = False, *, beta: Positive = 0.1) -> None:
        super().__init__()
        if model.encoder is not None:
            raise ValueError("dpo requires a decoder-only model.")
        self.beta = beta
        # LoRA leaves the weights unchanged, so the reference model can share them.
        shared_objects = [model.tokenizer, model.registry, *(model.tensors().values() if lora else ())]
        reference_model = copy.deepcopy(model, {id(shared): shared for shared in shared_objects})
        self.get_reference_model = lambda: reference_model  # not a submodule, so it is never trained or saved
        self.get_encoder = cache(lambda use_chat_template: ExampleEncoder.from_model(model, use_chat_template))

    def encode_row(self, row: Mapping[str, Any], tokenizer: zoo.Tokenizer) -> dict[str, Any]:
        encoder = self.get_encoder(tokenizer.chat_template is not None)
        encoded_row: dict[str, Any] = {}
        for side, record in zip(SIDES, parse_preference(zoo.Row("preference row", row)), strict=True):
            turn = encoder.encode_last_answer(record, keep_trailer=True)  # as TRL does
            encoded_row[side] = turn.context_ids + turn.answer_ids
            encoded_row[f"{side}_prompt_length"] = len(turn.context_ids)
        return encoded_row

    def forward(self, model: zoo.Model, batch: zoo.Batch) -> Tensor:
        ids, is_answer = _stack_sides(batch.extras)
        reference_model = self.get_reference_model()
        with reference_model.evaluation_mode():
            reference_logprobs = _compute_answer_logprobs(reference_model, ids, is_answer)
        chosen_ratios, rejected_ratios = (_compute_answer_logprobs(model, ids, is_answer) - reference_logprobs).chunk(2)
        return -F.logsigmoid(self.beta * (chosen_ratios - rejected_ratios)).sum()

    def count_loss_terms(self, batch: zoo.Batch) -> int:
        return len(batch.ids)

    def compute_validation_metric(self, model: zoo.Model, batch: zoo.Batch) -> Tensor:
        return self.forward(model, batch)


def _stack_sides(extras: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the ids of the chosen rows and then the rejected rows, `[2 * batch, time]`, and where the answers are."""
    width = max(extras[side].shape[1] for side in SIDES)
    ids = torch.cat([F.pad(extras[side], (0, width - extras[side].shape[1])) for side in SIDES])
    starts = torch.cat([extras[f"{side}_prompt_length"] for side in SIDES])
    ends = torch.cat([extras[f"{side}_mask"].sum(1) for side in SIDES])
    positions = torch.arange(width, device=ids.device)
    return ids, (positions >= starts[:, None]) & (positions < ends[:, None])


def _compute_answer_logprobs(model: zoo.Model, ids: Tensor, is_answer: Tensor) -> Tensor:
    """Return the summed log-probability of the answer in each row."""
    is_scored = is_answer[:, 1:]
    hidden = model.compute_hidden_states(ids[:, :-1])[is_scored]  # [tokens, emb_dim]
    targets = ids[:, 1:][is_scored]

    def compute_logprobs(hidden_chunk: Tensor, target_chunk: Tensor) -> Tensor:
        return -F.cross_entropy(model.head(hidden_chunk[None])[0].float(), target_chunk, reduction="none")

    chunks = zip(hidden.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True)
    logprobs = torch.cat([checkpoint(compute_logprobs, *chunk, use_reentrant=False) for chunk in chunks])
    return logprobs.new_zeros(is_scored.shape).masked_scatter(is_scored, logprobs).sum(1)
