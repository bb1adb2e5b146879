"""The decoding loop, for a model with a KV cache, a recurrent one, one with no cache, and an encoder-decoder."""

import itertools
import random
import threading

import pytest
import torch

import zoo
from support import assert_close, build_tiny_model, raises_zoo_error
from support.decoding import (
    CACHE_KINDS,
    PROMPTS,
    assert_matches_uncached_pass,
    build_model_with_cache_kind,
    compute_uncached_logits,
    record_pass_sizes,
)
from zoo_plugins.layers.heads import LinearHead

SAMPLED = {"temperature": 1.5, "seed": 3, "max_new_tokens": 12}


@pytest.fixture(params=CACHE_KINDS)
def model(request):
    return build_model_with_cache_kind(request.param)


def list_token_ids(completions):
    return [completion.token_ids for completion in completions]


def test_greedy_tokens_and_logprobs_match_an_uncached_pass(model):
    completion = model.generate(PROMPTS[1], max_new_tokens=10, logprobs=3)
    expected = compute_uncached_logits(model, PROMPTS[1], completion.token_ids)[:-1].log_softmax(-1)
    assert completion.token_ids == expected.argmax(-1).tolist()
    assert_close(torch.tensor([list(entry.top.values()) for entry in completion.logprobs]), expected.topk(3).values)


def test_head_that_mixes_positions_sees_the_whole_sequence():
    class RunningSumHead(LinearHead):
        stepwise = False

        def forward(self, x):
            return super().forward(x.cumsum(-2))

    assert_matches_uncached_pass(build_tiny_model(head=RunningSumHead), max_new_tokens=6)


@pytest.mark.parametrize("options", [{"max_new_tokens": 9}, SAMPLED, {"beams": 3, "max_new_tokens": 6}])
def test_every_row_of_a_batch_matches_its_prompt_alone(model, options):
    batched = model.generate_batch(PROMPTS, batch_size=4, **options)
    assert list_token_ids(batched) == [model.generate(prompt, **options).token_ids for prompt in PROMPTS]


def test_requests_join_and_leave_a_running_batch_with_different_options(model):
    rng = random.Random(0)
    engine = zoo.Engine(model, batch_size=4)
    submissions = []
    for seed in range(16):
        options = rng.choice([{}, {"top_k": 5}, {"beams": 2}, {"draft": "ngram"}, {"n": 2}])
        options = options | {"seed": seed, "max_new_tokens": rng.randint(1, 12)}
        prompt = rng.choice(PROMPTS)
        submissions.append((engine.submit(prompt, **options), prompt, options))
        cancelled_request = engine.submit(prompt)
        for _ in range(rng.randint(0, 3)):
            engine.step()
        engine.cancel(cancelled_request)
    for request, prompt, options in submissions:
        assert list_token_ids(engine.finish(request)) == list_token_ids(model.generate_batch([prompt], **options))
    assert engine.active_slot_count == 0


def test_step_returns_the_requests_that_fit_in_the_batch():
    engine = zoo.Engine(build_tiny_model(), batch_size=2)
    requests = [engine.submit("a", max_new_tokens=count) for count in (1, 2, 1)]
    assert [engine.step() for _ in range(3)] == [set(requests[:2]), set(requests[1:]), set()]


def test_beam_scores_match_an_uncached_pass(model):
    completions = model.generate(PROMPTS[1], beams=4, n=3, max_new_tokens=6, length_penalty=0.5)
    scores = [completion.score for completion in completions]
    assert scores == sorted(scores, reverse=True)
    for completion in completions:
        logprobs = compute_uncached_logits(model, PROMPTS[1], completion.token_ids).log_softmax(-1)
        total_logprob = logprobs[range(6), completion.token_ids].sum().item()
        assert completion.score == pytest.approx(total_logprob / 6**0.5, abs=1e-4)


def test_seed_determines_the_text_without_touching_the_global_generator(model):
    rng_state = torch.get_rng_state()
    expected = model.generate("ab", **SAMPLED)
    assert model.generate("ab", n=3, **SAMPLED)[0] == expected != model.generate("ab", **SAMPLED | {"seed": 4})
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_dropout_is_off_and_train_mode_is_restored(model):
    expected = model.generate("ab", **SAMPLED)
    assert model.train().generate("ab", **SAMPLED) == expected
    assert all(module.training for module in model.modules())


def test_stream_joins_to_the_text(model):
    assert "".join(model.stream("ab", **SAMPLED)) == model.generate("ab", **SAMPLED).text


@pytest.mark.parametrize(("stop", "text"), [("🙂 t", "one "), (["zz", "ne"], "o"), ("two!", "one 🙂 two")])
def test_stream_withholds_a_stop_string_that_spans_tokens(stop, text):
    model = build_tiny_model()
    forced_ids = list("one 🙂 two\0".encode())

    def force_text(logits, token_ids):
        return logits.index_fill(-1, torch.tensor(forced_ids[token_ids.shape[1] - 2]), 1e4)

    stream = model.stream("ab", processors=[force_text], stop_tokens=[0], stop=stop)
    assert ("".join(stream), stream.completion.finish_reason) == (text, "stop")


def test_stop_string_may_end_inside_a_token(gpt2):
    assert gpt2.generate("Once upon a time", stop="a pla").text == ", the world was "


def test_context_length_is_a_limit_unless_the_window_slides(model):
    with raises_zoo_error("the prompt has 65 tokens, and the context holds 64"):
        model.generate("a" * 65)
    limited = model.generate("a" * 40, max_new_tokens=100)
    assert (limited.finish_reason, len(limited.token_ids)) == ("context", 63 if model.encoder else 24)
    sliding = model.generate("a" * 40, max_new_tokens=100, slide=True)
    assert (sliding.finish_reason, len(sliding.token_ids)) == ("length", 100)
    assert sliding.token_ids[: len(limited.token_ids)] == limited.token_ids


def test_empty_prompt_starts_from_the_bos_token(model):
    assert model.generate("", max_new_tokens=4) == model.generate("\n", max_new_tokens=4)
    with raises_zoo_error("no start token"):
        build_tiny_model(tokenizer="ids").generate("")


@pytest.mark.parametrize("cache_kind", ["cached", "recurrent", "mixed", "seq2seq"])
def test_shared_prefix_and_encoder_input_are_computed_once(cache_kind):
    model = build_model_with_cache_kind(cache_kind)
    token_counts = record_pass_sizes(model)
    model.generate("a" * 50, n=8, max_new_tokens=1)
    assert sum(token_counts) <= 60


def test_long_prompt_is_prefilled_in_chunks():
    model = build_tiny_model(context_length=3000)
    prompt = "one two " * 320
    token_counts = record_pass_sizes(model)
    assert model.generate(prompt, max_new_tokens=1).token_ids == [compute_uncached_logits(model, prompt, []).argmax()]
    assert token_counts[:3] == [1024, 1024, 512]


def test_one_model_in_train_mode_serves_many_threads(model):
    expected = {seed: model.generate("ab", **SAMPLED | {"seed": seed}) for seed in range(4)}
    model.train()
    actual = {}

    def generate_with_seed(seed):
        actual[seed] = model.generate("ab", **SAMPLED | {"seed": seed})

    threads = [threading.Thread(target=generate_with_seed, args=(seed,)) for seed in expected]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert actual == expected


def test_failing_request_does_not_fail_its_batch():
    engine = zoo.Engine(build_tiny_model())
    failing_request = engine.submit("a", processors=[lambda logits, token_ids: 1 / 0])
    valid_request = engine.submit("a", max_new_tokens=3)
    assert len(engine.finish(valid_request)[0].token_ids) == 3
    with pytest.raises(ZeroDivisionError):
        engine.finish(failing_request)


def test_prompts_are_read_only_as_needed():
    counter = itertools.count()
    engine = zoo.Engine(build_tiny_model(), batch_size=2)
    next(engine.complete_prompts(("a" for _ in counter), max_new_tokens=1))
    assert next(counter) < 100


def test_long_prefill_matches_an_uncached_pass():
    model = build_tiny_model(context_length=4096, position="rotary", n_layers=1)
    prompt_ids = torch.randint(256, (2300,)).tolist()
    completion = model.generate(prompt_ids, max_new_tokens=3, logprobs=0, ignore_end=True)
    with torch.no_grad():
        logprobs = model(torch.tensor([prompt_ids + completion.token_ids[:-1]]))[0, -3:].log_softmax(-1)
    assert [entry.logprob for entry in completion.logprobs] == pytest.approx(logprobs.amax(-1).tolist(), abs=1e-3)
