"""Group relative policy optimization (Shao et al., 2024), with one update for each sampled group."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import zoo


class GRPO(zoo.Trainer):
    """Samples `group_size` completions of each row's `prompt`, and reinforces those closest to its `answer`.

    The samples come from the current policy, so the probability ratio is 1 and needs no clipping. There is no KL
    penalty. Override `compute_reward` to use another reward.
    """

    example_rows = [
        {"prompt": "Say hello:", "answer": "hello, world"},
        {"prompt": "Count:", "answer": "1 2 3 4 5 6 7 8 9"},
    ]

    def __init__(self, *, group_size: int = 8, max_new_tokens: int = 16) -> None:
        super().__init__()
        if group_size < 2:
            raise ValueError(f"group_size must be at least 2, got {group_size}.")
        self.group_size = group_size
        self.max_new_tokens = max_new_tokens

    def encode_row(self, row: Mapping[str, Any], tokenizer: zoo.Tokenizer) -> dict[str, Any]:
        return {"prompt": tokenizer.encode(row["prompt"]), "answer": tokenizer.encode_piece(str(row["answer"]))}

    def count_loss_terms(self, batch: zoo.Batch) -> int:
        return len(batch.extras["prompt"])

    def compute_reward(self, completion: str, answer: str) -> float:
        """Return the similarity of the two texts, from 0 to 1."""
        return SequenceMatcher(None, completion.strip(), answer.strip()).ratio()

    def forward(self, model: zoo.Model, batch: zoo.Batch) -> Tensor:
        losses = [self.compute_group_loss(model, prompt_ids, answer) for prompt_ids, answer in unpad_rows(model, batch)]
        return torch.stack(losses).sum()

    def compute_group_loss(self, model: zoo.Model, prompt_ids: list[int], answer: str) -> Tensor:
        """Return the policy-gradient loss of one prompt, averaged over its sampled completions."""
        completions = model.generate_batch(
            [prompt_ids],
            n=self.group_size,
            max_new_tokens=self.max_new_tokens,
            temperature=1.0,
            top_k=None,
            top_p=None,
            seed=int(torch.randint(2**31, ())),
        )
        rewards = torch.tensor([self.compute_reward(completion.text, answer) for completion in completions])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)  # [group_size]
        logprobs = compute_mean_logprobs(model, prompt_ids, [completion.token_ids for completion in completions])
        return -(advantages.to(logprobs.device) * logprobs).mean()

    def compute_validation_metric(self, model: zoo.Model, batch: zoo.Batch) -> float:
        """Sum the negated rewards of greedy decoding, so that the checkpoint with the highest reward is kept."""
        total_reward = 0.0
        for prompt_ids, answer in unpad_rows(model, batch):
            completion = model.generate(prompt_ids, max_new_tokens=self.max_new_tokens, temperature=0)
            total_reward += self.compute_reward(completion.text, answer)
        return -total_reward


def unpad_rows(model: zoo.Model, batch: zoo.Batch) -> list[tuple[list[int], str]]:
    """Return each row's prompt token ids and answer text."""
    extras = batch.extras
    rows = []
    for index in range(len(extras["prompt"])):
        prompt_ids = extras["prompt"][index][extras["prompt_mask"][index]].tolist()
        answer_ids = extras["answer"][index][extras["answer_mask"][index]].tolist()
        rows.append((prompt_ids, model.tokenizer.decode(answer_ids)))
    return rows


def compute_mean_logprobs(model: zoo.Model, prompt_ids: list[int], completions: list[list[int]]) -> Tensor:
    """Return the mean log-probability of each completion's tokens, `[group_size]`, with gradients."""
    sequences = [torch.tensor(prompt_ids + completion_ids, device=model.device) for completion_ids in completions]
    token_ids = pad_sequence(sequences, batch_first=True, padding_value=-1)
    targets = token_ids[:, len(prompt_ids) :]  # [group_size, completion_length]
    hidden = model.compute_hidden_states(token_ids[:, :-1].clamp(min=0))[:, len(prompt_ids) - 1 :]
    losses = F.cross_entropy(model.head(hidden).float().mT, targets, ignore_index=-1, reduction="none")
    return -losses.sum(1) / (targets >= 0).sum(1).clamp(min=1)
