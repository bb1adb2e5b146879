"""Runs one forward pass and records its activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from zoo.errors import ZooError
from zoo.generation.generation_config import GenerationConfig
from zoo.generation.request import Prompt, Request, validate_token_ids
from zoo.interfaces.tokenizer import Tokenizer
from zoo.model.context import ActivationTrace
from zoo.model.transformer import Transformer

REPLACEMENT_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Trace:
    """The activations of one forward pass. A stack that runs a block several times has one layer for each call."""

    token_ids: list[int]
    """The decoder's input."""

    tokens: list[str]
    """The text of each of `token_ids`."""

    residuals: Tensor
    """The output of each of the decoder's blocks, `[layers, time, emb_dim]`."""

    attention: dict[str, Tensor]
    """The attention weights, `[heads, time, keys]`, by the part's address. Further calls add further heads."""

    predictions: list[list[list[tuple[str, float]]]]
    """The logit lens: for each layer and position, the most likely next tokens with their probabilities."""

    logits: Tensor
    """The model's output, `[time, vocab_size]`."""

    source_ids: list[int]
    """The encoder's input. It is empty for a decoder-only model."""

    encoder_residuals: Tensor | None
    """The output of each of the encoder's blocks."""


def trace(model: Transformer, text: Prompt, top: int = 5, *, target: Prompt = "") -> Trace:
    """Run `model` on `text`, and return its residual stream, attention weights and logit lens.

    Args:
        model: The model.
        text: A string or token ids. If the model has an encoder, this is the encoder's input.
        top: The number of predictions for each layer and position.
        target: Appended to the decoder's input, which is only the BOS token if the model has an encoder.
    """
    if top < 1:
        raise ZooError(f"top: must be at least 1, got {top}.")
    request = Request(GenerationConfig(model, {}), text)
    if isinstance(target, str):
        target_ids = model.tokenizer.encode_piece(target)
    else:
        target_ids = validate_token_ids(target, model.variant["vocab_size"])
    token_ids = request.prompt_ids + target_ids

    recording = ActivationTrace()
    with model.evaluation_mode():
        ctx = model.context(torch.tensor([token_ids], device=model.device), recording=recording)
        if request.source_ids:
            model.encode(ctx, torch.tensor([request.source_ids], device=model.device))
        encoder_residuals = list(recording.residuals)
        logits = model.head(model.run_decoder(ctx))[0]
        residuals = recording.residuals[len(encoder_residuals) :]
        predictions = [_list_predictions(model, residual[0], top) for residual in residuals]

    patterns: dict[str, list[Tensor]] = {}
    addresses = {part: address for address, part in model.get_parts().items()}
    for owner, weights in recording.patterns:
        if owner in addresses:
            patterns.setdefault(addresses[owner], []).append(weights[0])
    return Trace(
        token_ids=token_ids,
        tokens=[format_token(model.tokenizer, token_id) for token_id in token_ids],
        residuals=torch.cat(residuals),
        attention={address: torch.cat(calls) for address, calls in patterns.items()},
        predictions=predictions,
        logits=logits,
        source_ids=request.source_ids,
        encoder_residuals=torch.cat(encoder_residuals) if encoder_residuals else None,
    )


def compute_logit_lens(model: Transformer, residual: Tensor) -> Tensor:
    """Return the logits that `model` would give if `residual`, `[time, emb_dim]`, were its last block's output."""
    return model.head(model.decoder.final_norm(residual[None]))[0]


def format_token(tokenizer: Tokenizer, token_id: int) -> str:
    r"""Return a token's text, with the bytes of an incomplete UTF-8 character escaped, as in `\xe7`."""
    text = tokenizer.decode([token_id])
    if REPLACEMENT_CHARACTER not in text:
        return text
    return _get_token_bytes(tokenizer)[token_id].decode(errors="backslashreplace")


@lru_cache(maxsize=1)
def _get_token_bytes(tokenizer: Tokenizer) -> Sequence[bytes]:
    return tokenizer.token_bytes()


def _list_predictions(model: Transformer, residual: Tensor, top: int) -> list[list[tuple[str, float]]]:
    probabilities = compute_logit_lens(model, residual).float().softmax(-1)
    top_probabilities, top_ids = probabilities.topk(min(top, probabilities.shape[-1]))
    return [
        [(format_token(model.tokenizer, token_id), probability) for token_id, probability in zip(*row, strict=True)]
        for row in zip(top_ids.tolist(), top_probabilities.tolist(), strict=True)
    ]
