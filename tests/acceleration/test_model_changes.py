"""Whatever changes between two steps, decoding gives what plain PyTorch gives."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from support import build_tiny_model
from support.decoding import LLAMA_PARTS, SAMPLED, PlainDecoder, assert_matches_uncached_pass, list_step_graphs
from zoo.acceleration.graph_cache import get_graph_cache

PROMPT = "a prompt that is long enough to be worth caching"
PYTHON_STATE = {"factor": 1.0}


class ScaledActivation(zoo.Activation):
    def forward(self, x):
        return F.gelu(x) * PYTHON_STATE["factor"]


def edit_in_place(block):
    with torch.no_grad():
        block.attention.out.weight.mul_(-1)


def patch_forward(block):
    forward = block.feedforward.forward
    block.feedforward.forward = lambda x, ctx: -forward(x, ctx)


def parametrize_weight(block):
    layer = nn.utils.parametrizations.weight_norm(block.feedforward.up)
    layer.parametrizations.weight.original0.data.mul_(3)


CHANGES = {
    "data edit": lambda block: block.attention.qkv.weight.data.mul_(-1),
    "in-place edit": edit_in_place,
    "new data": lambda block: setattr(block.attention.out.weight, "data", torch.randn(32, 32) * 0.2),
    "transposed data": lambda block: setattr(block.attention.out.weight, "data", block.attention.out.weight.data.T),
    "new parameter": lambda block: setattr(block.attention.out, "bias", nn.Parameter(torch.randn(32))),
    "attribute": lambda block: setattr(block.attention, "scale", block.attention.scale * 1.5),
    "new module": lambda block: setattr(block.feedforward, "activation", nn.Tanh()),
    "hook": lambda block: block.register_forward_hook(lambda module, inputs, output: output * 1.5),
    "patched forward": patch_forward,
    "parametrization": parametrize_weight,
}


@pytest.fixture(autouse=True)
def reset_python_state(monkeypatch):
    monkeypatch.setitem(PYTHON_STATE, "factor", 1.0)


def assert_next_token_is_plain(engine, request, decoder, grad_mode=nullcontext):
    """Step the engine once, and compare the request's new token with the reference decoder's."""
    expected_logprobs = decoder.compute_next_logits().log_softmax(-1)
    with grad_mode():
        engine.step()
    output = request.outputs[0]
    decoder.token_ids.append(int(expected_logprobs.argmax()))
    assert request.prompt_ids + output.token_ids == decoder.token_ids
    assert output.logprobs[-1].logprob == pytest.approx(float(expected_logprobs.max()), abs=2e-3)


@pytest.mark.parametrize("change", CHANGES)
def test_change_shows_in_the_next_call(change):
    model = build_tiny_model(generation={"draft": "self"})
    before = model.generate("ab", **SAMPLED, draft=False)
    assert model.generate("ab", **SAMPLED).token_ids == before.token_ids
    CHANGES[change](model.decoder.blocks[0])
    assert assert_matches_uncached_pass(model).logprobs != before.logprobs


@pytest.mark.parametrize("change", CHANGES)
def test_change_shows_in_the_next_step_although_tokens_were_verified_ahead(change, default_speculation):
    model = build_tiny_model()
    engine = zoo.Engine(model)
    request = engine.submit("ab", max_new_tokens=40, logprobs=0)
    decoder = PlainDecoder(model, request.prompt_ids)
    for _ in range(12):
        assert_next_token_is_plain(engine, request, decoder)
    while not engine.scheduler.running[0].pending_tokens:
        assert_next_token_is_plain(engine, request, decoder)
    CHANGES[change](model.decoder.blocks[0])
    for _ in range(6):
        assert_next_token_is_plain(engine, request, decoder)


@pytest.mark.parametrize("change", [*CHANGES, "one row", "swapped rows", "python state"])
def test_prefix_is_not_reused_after_a_change(change):
    model = build_tiny_model(**({"activation": ScaledActivation} if change == "python state" else {}))
    engine = zoo.Engine(model)
    options = {"max_new_tokens": 1, "logprobs": 0}
    (before,) = engine.finish(engine.submit(PROMPT, **options))
    embeddings = model.embedding.weight.data
    if change == "one row":
        embeddings[ord("p")] += torch.randn(32)
    elif change == "swapped rows":
        model.decoder.blocks[0].attention.qkv.weight.data[[64, 95]] = model.decoder.blocks[0].attention.qkv.weight.data[
            [95, 64]
        ]
    elif change == "python state":
        PYTHON_STATE["factor"] = -2.0
    else:
        CHANGES[change](model.decoder.blocks[0])
    (after,) = engine.finish(engine.submit(PROMPT, **options))
    assert after == model.generate(PROMPT, **options) != before


def test_processor_can_add_a_hook_in_the_middle_of_a_call():
    model = build_tiny_model()
    outputs = []

    def add_hook(logits, token_ids):
        if token_ids.shape[1] == 10:
            model.decoder.blocks[0].register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
        return logits

    model.generate("ab", max_new_tokens=14, processors=[add_hook])
    assert len(outputs) == 5


def test_prefix_is_reused_while_the_model_is_unchanged(monkeypatch):
    engine = zoo.Engine(build_tiny_model())
    engine.finish(engine.submit(PROMPT, max_new_tokens=1))
    monkeypatch.setattr("zoo.generation.prefill.Prefill.compute_logits", None)
    assert len(engine.finish(engine.submit(PROMPT, max_new_tokens=3))[0].token_ids) == 3


def test_optimizer_step_keeps_the_graphs_and_discards_the_draft_weights():
    model = build_tiny_model()
    model.generate("ab", **SAMPLED, draft=False)
    (graph,) = list_step_graphs(model)
    model.generate("ab", **SAMPLED, draft="self")
    assert get_graph_cache(model).draft_weights.is_built
    edit_in_place(model.decoder.blocks[0])
    assert_matches_uncached_pass(model, draft=False)
    assert graph in list_step_graphs(model)
    assert not get_graph_cache(model).draft_weights.is_built


def test_engine_follows_a_new_dtype_in_the_middle_of_a_sequence():
    model = build_tiny_model()
    expected = model.generate("ab", max_new_tokens=12).token_ids
    engine = zoo.Engine(model)
    request = engine.submit("ab", max_new_tokens=12)
    for _ in range(6):
        engine.step()
    model.double()
    assert engine.finish(request)[0].token_ids == expected


def test_autocast_does_not_leak_into_later_requests():
    model = build_tiny_model()
    engine = zoo.Engine(model)
    expected = model.generate(PROMPT, **SAMPLED | {"max_new_tokens": 8})
    with torch.autocast("cpu", torch.bfloat16):
        (autocast,) = engine.finish(engine.submit(PROMPT, **SAMPLED | {"max_new_tokens": 8}))
    (after,) = engine.finish(engine.submit(PROMPT, **SAMPLED | {"max_new_tokens": 8}))
    assert autocast.logprobs[-1].logprob != pytest.approx(expected.logprobs[-1].logprob, abs=1e-5)
    assert [entry.logprob for entry in after.logprobs] == pytest.approx(
        [e.logprob for e in expected.logprobs], abs=1e-5
    )


@pytest.mark.parametrize("seed", range(8))
def test_decoding_interleaved_with_random_changes_gives_plain_tokens(seed, default_speculation):
    rng = random.Random(seed)
    overrides = [{}, LLAMA_PARTS, {"activation": ScaledActivation}, {"position": "alibi"}][seed % 4]
    model = build_tiny_model(drop_rate=0.3, **overrides)
    engine = zoo.Engine(model)
    hook_handles = []

    def add_hook():
        modules = [module for module in model.decoder.modules() if isinstance(module, zoo.Part | nn.Linear)]
        factor = rng.uniform(0.5, 1.5)
        hook = rng.choice(modules).register_forward_hook(lambda m, i, output: output * factor * PYTHON_STATE["factor"])
        hook_handles.append(hook)

    def remove_hooks():
        while hook_handles:
            hook_handles.pop().remove()

    def apply_block_change():
        name = rng.choice([name for name in CHANGES if name not in ("hook", "patched forward", "parametrization")])
        CHANGES[name](rng.choice(model.decoder.blocks))

    changes = [
        add_hook,
        remove_hooks,
        apply_block_change,
        apply_block_change,
        lambda: PYTHON_STATE.update(factor=rng.uniform(0.5, 1.5)),
        lambda: model.train(rng.random() < 0.5),
        lambda: model.decoder.dropout.train(),
    ]
    for _ in range(3):
        request = engine.submit(PROMPT[: rng.choice([2, 30])], max_new_tokens=20, logprobs=0)
        decoder = PlainDecoder(model, request.prompt_ids)
        while not request.done:
            grad_mode = rng.choice([nullcontext, torch.no_grad, torch.inference_mode])
            assert_next_token_is_plain(engine, request, decoder, grad_mode)
            if rng.random() < 0.2:
                rng.choice(changes)()


def test_bfloat16_greedy_text_is_repeatable_and_equal_under_speculation(default_speculation):
    model = build_tiny_model(emb_dim=64, **LLAMA_PARTS).bfloat16()
    options = {"max_new_tokens": 40, "logprobs": 0}
    completions = [model.generate("ab", draft=draft, **options) for draft in (False, False, None, "self", "ngram")]
    assert completions == [completions[0]] * 5
