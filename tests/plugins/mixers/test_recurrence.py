"""The chunked recurrence equals its definition, which is a loop over tokens."""

import pytest
import torch
import torch.nn.functional as F

from support import build_tiny_model, raises_zoo_error
from zoo_plugins.mixers.recurrence import CHUNK_SIZE

RECURRENT_MIXERS = ["short_conv", "gated_deltanet", "mamba2"]
LENGTH = 2 * CHUNK_SIZE + 7


def build_model(mixer, **overrides):
    return build_tiny_model(attention=mixer, position="none", context_length=4096, **overrides)


def sample_token_ids(length):
    return torch.randint(256, (1, length), generator=torch.Generator().manual_seed(length))


def compute_gradients(model, logits):
    return torch.autograd.grad(logits.square().sum() / 1000, list(model.parameters()))


@pytest.mark.parametrize("mixer", RECURRENT_MIXERS)
def test_token_by_token_decoding_matches_chunked_forward_pass(mixer):
    model = build_model(mixer)
    prompt_ids = sample_token_ids(CHUNK_SIZE + 3)[0].tolist()
    completion = model.generate(prompt_ids, max_new_tokens=CHUNK_SIZE + 4, logprobs=0, ignore_end=True, draft=None)
    token_ids = torch.tensor(prompt_ids + completion.token_ids)
    with torch.no_grad():
        expected = -F.cross_entropy(model(token_ids[None])[0, :-1], token_ids[1:], reduction="none")
    actual = torch.tensor([entry.logprob for entry in completion.logprobs])
    torch.testing.assert_close(actual, expected[len(prompt_ids) - 1 :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mixer", RECURRENT_MIXERS)
def test_packed_documents_match_separate_ones_in_logits_and_gradients(mixer):
    model = build_model(mixer)
    lengths = [1, CHUNK_SIZE - 1, 2, CHUNK_SIZE + 9, 5]  # One boundary is at the start of a chunk.
    token_ids = sample_token_ids(sum(lengths))
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    packed = model(token_ids, documents=documents)
    separate = torch.cat([model(document) for document in token_ids.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(packed, separate, atol=1e-4, rtol=0)
    torch.testing.assert_close(compute_gradients(model, packed), compute_gradients(model, separate), atol=1e-3, rtol=0)


@pytest.mark.parametrize("mixer", RECURRENT_MIXERS)
@torch.no_grad()
def test_padding_at_any_position_is_skipped(mixer):
    model = build_model(mixer)
    token_ids = sample_token_ids(LENGTH)
    mask = torch.rand(1, LENGTH, generator=torch.Generator().manual_seed(0)) > 0.3
    mask[:, : CHUNK_SIZE + 1] = False
    torch.testing.assert_close(model(token_ids, mask)[mask], model(token_ids[mask][None])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("mixer", RECURRENT_MIXERS)
def test_training_under_bfloat16_autocast_gives_finite_gradients(mixer):
    model = build_model(mixer).train()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(sample_token_ids(CHUNK_SIZE + 1))
    assert all(gradient.isfinite().all() for gradient in compute_gradients(model, logits.float()))


@pytest.mark.parametrize("mixer", RECURRENT_MIXERS)
def test_encoder_is_rejected(mixer):
    with raises_zoo_error("cannot be in an encoder"):
        build_model(mixer, encoder={}, decoder={"block": "pre_ln_cross"})
