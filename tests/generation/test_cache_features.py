"""Sliding windows, length thresholds and recurrent state through the whole engine, against uncached decoding."""

import pytest

from support import compute_logits
from support.model_properties import build_custom_model, draw_token_ids

BASE = {"position": "rotary", "context_length": 1024}
WINDOW = {"attention": {"type": "multi_head", "window": 6}}
LONGROPE = {"position": {"type": "longrope", "trained_length": 90, "long_factors": [4.0] * 4}}
VARIANTS = {
    "window": BASE | WINDOW,
    "window_and_shared_kv": BASE | {"attention": {"type": "shared_kv", "window": 6}, "stack": "looped"},
    "window_and_convolution": BASE | WINDOW | {"layers.0.attention": "convolution_mixer"},
    "state": BASE | {"attention": "running_sum", "block": "double_mixing"},
    "longrope": BASE | LONGROPE,
    "longrope_and_window": BASE | WINDOW | LONGROPE,
    "longrope_and_state": BASE | LONGROPE | {"layers.1.attention": "running_sum"},
}
OPTIONS = {"max_new_tokens": 24, "ignore_end": True, "logprobs": 1}


def assert_matches_uncached(model, prompt, completion, *, is_greedy=True):
    """Recompute the whole sequence for each token, and compare its log-probability."""
    token_ids = list(prompt)
    for token_id, logprob in zip(completion.token_ids, completion.logprobs, strict=True):
        expected = compute_logits(model, token_ids)[0, -1].log_softmax(-1)
        assert logprob.logprob == pytest.approx(expected[token_id].item(), abs=2e-4)
        assert not is_greedy or token_id == expected.argmax()
        token_ids.append(token_id)


@pytest.mark.parametrize("name", VARIANTS)
def test_batch_with_shared_prefixes_and_chunked_prefill_matches_uncached(name):
    model = build_custom_model(**VARIANTS[name])
    long_prompt = draw_token_ids(600)
    prompts = [long_prompt, long_prompt[:80], [*long_prompt[:560], 1], long_prompt[:91]]
    options = OPTIONS | {"max_new_tokens": 12}
    for prompt, completion in zip(prompts, model.generate_batch(prompts, batch_size=2, **options), strict=True):
        assert_matches_uncached(model, prompt, completion)


@pytest.mark.parametrize("name", VARIANTS)
def test_speculative_decoding_matches_uncached(name):
    model = build_custom_model(**VARIANTS[name])
    prompt = draw_token_ids(80)
    draft_model = build_custom_model(**VARIANTS[name], n_layers=3)
    (completion,) = model.generate_batch([prompt], draft=draft_model, draft_tokens=4, **OPTIONS)
    assert_matches_uncached(model, prompt, completion)


@pytest.mark.parametrize("name", VARIANTS)
def test_beam_search_matches_uncached(name):
    model = build_custom_model(**VARIANTS[name])
    prompt = draw_token_ids(80)
    (completion,) = model.generate_batch([prompt], beams=3, **OPTIONS)
    assert_matches_uncached(model, prompt, completion, is_greedy=False)
