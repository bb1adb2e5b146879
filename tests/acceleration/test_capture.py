"""Decode steps replay from graphs, and Python code inside the model still runs at every step."""

import copy
import gc
import json
import multiprocessing
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from support import (
    ARITHMETIC_CORPUS,
    SEQ2SEQ,
    assert_close,
    build_tiny_model,
    cross_layer_parts,
    import_example,
    run_python,
)
from support.decoding import (
    LLAMA_PARTS,
    SAMPLED,
    assert_matches_uncached_pass,
    compute_uncached_logits,
    list_step_graphs,
)
from zoo.acceleration.graph_cache import get_graph_cache
from zoo.acceleration.python_call import PythonCall
from zoo_plugins.layers.feedforwards import MLP

GLOBAL_STATE = {"factor": 1.0}


class StatefulActivation(zoo.Activation):
    """Multiplies by Python state of several kinds."""

    class_factor = 1.0

    def __init__(self):
        super().__init__()
        self.array = np.ones(1)

    def forward(self, x):
        return F.gelu(x) * (GLOBAL_STATE["factor"] * type(self).class_factor * float(self.array[0]))


class BranchingFeedForward(MLP):
    def forward(self, x, ctx):
        return super().forward(x, ctx) * (-1 if ctx.positions.max() > 15 else 1)


def count_python_calls(model):
    return [sum(isinstance(step, PythonCall) for step in graph.steps) for graph in list_step_graphs(model)]


def generate_without_graphs(model, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr("zoo.acceleration.capture.are_kernels_available", lambda: False)
        return model.generate("ab", **SAMPLED | options)


@pytest.mark.parametrize(
    ("example", "overrides", "python_call_count"),
    [
        ("dynamic-tanh", {"norm": "dynamic_tanh"}, 5),
        ("differential-attention", {"attention": "differential"}, 2),
        ("linear-attention", {"attention": "linear"}, 2),
        ("kerple", {"position": "kerple"}, 1),
        ("switch-experts", {"feedforward": "switch"}, 2),
    ],
)
def test_undeclared_part_runs_in_python_between_captured_spans(example, overrides, python_call_count, monkeypatch):
    model = build_tiny_model(plugins=[import_example(example)], **overrides)
    for module in model.modules():
        if type(module).__module__.startswith(f"zoo_{example.replace('-', '_')}"):
            monkeypatch.setattr(type(module), "supports_graph_capture", False)
    for prompt in ("ab", "another prompt"):
        assert_matches_uncached_pass(model, prompt)
    assert count_python_calls(model) == [python_call_count]


@pytest.mark.parametrize("change", ["global", "class attribute", "array"])
def test_undeclared_part_sees_new_python_state(change, monkeypatch):
    model = build_tiny_model(activation=StatefulActivation)
    before = assert_matches_uncached_pass(model)
    if change == "global":
        monkeypatch.setitem(GLOBAL_STATE, "factor", -3.0)
    elif change == "class attribute":
        monkeypatch.setattr(StatefulActivation, "class_factor", -3.0)
    else:
        model.decoder.blocks[0].feedforward.activation.array[0] = -3.0
    assert assert_matches_uncached_pass(model).logprobs != before.logprobs


def test_branch_on_positions_is_not_frozen_in_inference_mode(monkeypatch):
    model = build_tiny_model(feedforward=BranchingFeedForward)
    with torch.inference_mode():
        actual = model.generate("ab", **SAMPLED)
    assert actual.token_ids == generate_without_graphs(model, monkeypatch).token_ids


def test_part_that_wrongly_declares_capture_still_runs_eagerly(monkeypatch):
    monkeypatch.setattr(BranchingFeedForward, "supports_graph_capture", True)
    model = build_tiny_model(feedforward=BranchingFeedForward)
    assert model.generate("ab", **SAMPLED).token_ids == generate_without_graphs(model, monkeypatch).token_ids
    assert list_step_graphs(model) == [None]


def test_graph_from_inference_mode_replays_outside_it():
    model = build_tiny_model()
    with torch.inference_mode():
        inside = model.generate("ab", **SAMPLED)
    assert model.generate("ab", **SAMPLED).token_ids == inside.token_ids


@pytest.mark.parametrize("target", ["block", "linear", "class", "position"])
def test_patched_method_runs_once_per_token(target, monkeypatch, default_speculation):
    model = build_tiny_model(n_layers=1, position="rotary")
    model.generate("ab", **SAMPLED)
    block = model.decoder.blocks[0]
    owner, name = {
        "block": (block, "forward"),
        "linear": (block.attention.qkv, "forward"),
        "class": (type(block.feedforward), "forward"),
        "position": (model.decoder.position, "rotate"),
    }[target]
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    model.generate("ab", **SAMPLED)
    assert len(calls) == SAMPLED["max_new_tokens"]


@pytest.mark.parametrize("draft", [None, "self"])
def test_hook_sees_every_real_pass_and_no_draft_pass(draft, default_speculation):
    model = build_tiny_model()
    outputs = []
    model.head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    completion = model.generate("ab", **SAMPLED, draft=draft)
    hooked_logits = torch.cat(outputs, dim=1)[0]
    assert_close(hooked_logits, compute_uncached_logits(model, "ab", completion.token_ids)[:-1])


@pytest.mark.parametrize(
    "path", ["embedding", "decoder", "decoder.stack", "decoder.blocks.0", "decoder.blocks.1.attention"]
)
@pytest.mark.parametrize("mixer", ["multi_head", "value_mix", cross_layer_parts.RunningSumMixer])
def test_hook_can_edit_in_place_anywhere_in_the_model(path, mixer):
    def scale_output(module, inputs, output):
        output.mul_(1.5)

    def shift_input(module, inputs):
        if inputs[0].is_floating_point():
            inputs[0][..., 0] += 1

    model = build_tiny_model(attention=mixer)
    model.get_submodule(path).register_forward_hook(scale_output)
    model.get_submodule(path).register_forward_pre_hook(shift_input)
    assert_matches_uncached_pass(model)
    assert count_python_calls(model) == [1]


def test_declared_children_of_a_hooked_block_are_replayed():
    model = build_tiny_model()
    block = model.decoder.blocks[0]
    block.register_forward_hook(lambda *_: None)
    assert_matches_uncached_pass(model)
    entries = get_graph_cache(model).graphs.entries
    assert {key[1][0] for key, entry in entries.items() if key[1] and entry.graph} == {
        block.attention,
        block.feedforward,
    }


def test_hook_that_changes_the_shape_of_its_result_falls_back_to_eager_steps():
    model = build_tiny_model(attention=cross_layer_parts.RunningSumMixer)

    def narrow_late_outputs(module, inputs, output):
        is_late = inputs[1].positions[..., None] >= 10
        return output[..., :1] if is_late.all() else torch.where(is_late, output[..., :1], output)

    model.decoder.blocks[1].feedforward.register_forward_hook(narrow_late_outputs)
    assert_matches_uncached_pass(model)


def test_hook_inside_a_replayed_block_of_a_hooked_stack():
    model = build_tiny_model(n_layers=3, position="rotary", **{"layers.0.position": "none"})
    for module in (model.decoder.stack, model.decoder.blocks[0].attention):
        module.register_forward_hook(lambda module, inputs, output: output * 2)
    assert_matches_uncached_pass(model)
    assert_matches_uncached_pass(model, "another prompt")


def test_global_hook_sees_every_step():
    model = build_tiny_model()
    model.generate("ab", **SAMPLED)
    modules = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: modules.append(module)):
        model.generate("ab", **SAMPLED)
    assert modules.count(model.head) == SAMPLED["max_new_tokens"]


def test_hook_can_generate_with_the_same_model():
    model = build_tiny_model()
    expected = model.generate("ab", **SAMPLED).token_ids
    inner_results = []

    def generate_once(module, inputs, output):
        if not inner_results and inputs[1].positions.max() == 10:
            inner_results.append(None)
            inner_results.append(model.generate("ab", **SAMPLED).token_ids)

    model.decoder.blocks[0].register_forward_hook(generate_once)
    assert model.generate("ab", **SAMPLED).token_ids == inner_results[1] == expected


def test_batches_and_beams_of_a_quantized_model_are_replayed(monkeypatch):
    model = zoo.quantize(build_tiny_model(emb_dim=64), data=ARITHMETIC_CORPUS)

    def generate_ids():
        batches = [model.generate_batch(["a", "bcd", "efghi"], max_new_tokens=12, beams=beams) for beams in (1, 2)]
        return [completion.token_ids for batch in batches for completion in batch]

    replayed_ids = generate_ids()
    assert {len(graph.output) for graph in list_step_graphs(model)} >= {3, 6}
    monkeypatch.setattr("zoo.acceleration.capture.are_kernels_available", lambda: False)
    assert generate_ids() == replayed_ids


@pytest.mark.parametrize("overrides", [{"position": "alibi"}, {"emb_dim": 24}, SEQ2SEQ], ids=str)
def test_graphs_follow_a_growing_cache(overrides):
    model = build_tiny_model(n_layers=1, context_length=400, **overrides)
    for prompt in ("a" * 120, "b" * 250, "c" * 5):
        assert_matches_uncached_pass(model, prompt, max_new_tokens=14)


def test_least_recently_used_graphs_are_discarded(monkeypatch):
    monkeypatch.setattr("zoo.acceleration.capture.GRAPH_MEMORY_BYTES", {"cpu": 1})
    model = build_tiny_model()
    for row_count in (1, 2, 3):
        model.generate("ab", n=row_count, **SAMPLED)
    assert len(list_step_graphs(model)) == 1


def test_threads_copies_and_worker_processes_agree():
    model = build_tiny_model(activation=StatefulActivation)
    expected = model.generate("ab", **SAMPLED).token_ids
    results = []
    threads = [
        threading.Thread(target=lambda: results.append(model.generate("ab", **SAMPLED).token_ids)) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [*results, copy.deepcopy(model).generate("ab", **SAMPLED).token_ids] == [expected] * 5

    model = build_tiny_model()
    expected = model.generate("ab", **SAMPLED).token_ids
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(zoo.Model.generate, (model, "ab"), SAMPLED).token_ids == expected


def test_deleting_a_model_frees_its_weights_without_a_collection():
    model = build_tiny_model()
    model.generate("ab", **SAMPLED)
    get_weight = weakref.ref(model.embedding.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert get_weight() is None
    finally:
        gc.enable()


def test_disabled_kernels_give_the_same_sampled_tokens():
    build_tiny_model(**LLAMA_PARTS).save("saved")
    flags = ["--max-new-tokens", 40, "--top-p", 0.9, "--seed", 1, "--json"]
    result = run_python("-m", "zoo", "generate", "saved", "ab", *flags, env={"ZOO_KERNELS": "0"})
    expected = zoo.load("saved").generate("ab", max_new_tokens=40, top_p=0.9, seed=1).token_ids
    assert json.loads(result.stdout)["completions"][0]["token_ids"] == expected


def test_torch_transforms_and_other_dtypes_work_after_decoding():
    model = build_tiny_model()
    model.generate("ab", **SAMPLED)
    ids = torch.randint(256, (1, 5))
    x = torch.randn(3, 32)
    with torch.no_grad():
        assert_close(torch.vmap(model.head)(x), model.head(x))
        assert_close(copy.deepcopy(model).double()(ids).float(), model(ids))
    assert len(model.bfloat16().generate("ab", max_new_tokens=20).token_ids) == 20


@pytest.mark.parametrize(
    "overrides", [{"position": "alibi"}, {"attention": cross_layer_parts.RunningSumMixer}], ids=str
)
def test_compiled_step_is_traced_once_and_matches_an_uncached_pass(overrides, monkeypatch):
    monkeypatch.setattr("zoo.acceleration.compiled_step.BACKEND", "aot_eager")
    model = build_tiny_model(n_layers=1, **overrides)
    for prompt in ("ab", "another prompt"):
        assert_matches_uncached_pass(model, prompt, compile=True)
    (compiled_step,) = get_graph_cache(model).graphs.compiled_steps.values()
    assert compiled_step is not None


@pytest.mark.parametrize("overrides", [{"feedforward": "experts"}, {"activation": StatefulActivation}], ids=str)
def test_compile_falls_back_to_piecewise_graphs_for_python_code(overrides):
    model = build_tiny_model(**overrides)
    assert_matches_uncached_pass(model, compile=True)
    assert count_python_calls(model) == [2]
