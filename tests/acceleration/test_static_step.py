"""The decode step has static shapes with every built-in part, and reads only token ids on the host."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import zoo
from support import SEQ2SEQ, build_tiny_model
from support.decoding import (
    BUILTIN_PARTS,
    LLAMA_PARTS,
    assert_matches_uncached_pass,
    build_model_with_part,
    list_step_graphs,
)
from zoo.acceleration.graph_cache import get_graph_cache
from zoo.acceleration.python_call import PythonCall
from zoo.generation.model_runner import ModelRunner
from zoo.generation.sampling import TokenTransfer

HOST_READS = {"item", "tolist", "numpy", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
OPTIONS = [
    {},
    {"temperature": 0.8, "top_p": 0.9, "seed": 1},
    {"temperature": 1.3, "top_p": 0.5, "seed": 2},
    {"top_k": 7, "min_p": 0.01, "typical_p": 0.9, "seed": 3},
    {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5, "no_repeat_ngram": 2},
]


class HostReadCounter(TorchFunctionMode):
    """Records each call that would make the host wait for a GPU, with the size of its tensor."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in HOST_READS:
            self.reads.append((func.__name__, args[0].numel()))
        return func(*args, **kwargs or {})


@pytest.fixture
def lookahead(monkeypatch):
    monkeypatch.setattr(ModelRunner, "supports_lookahead", True)


@pytest.mark.parametrize("part", BUILTIN_PARTS)
def test_step_with_a_builtin_part_is_captured_and_matches_an_uncached_pass(part):
    model = build_model_with_part(part)
    for prompt in ("ab", "another prompt"):
        assert_matches_uncached_pass(model, prompt, max_new_tokens=6, ignore_end=True)
    assert get_graph_cache(model).snapshot.python_modules == []
    (graph,) = list_step_graphs(model)
    has_graph_break = any(isinstance(step, PythonCall) for step in graph.steps)
    assert has_graph_break == part.endswith("experts")  # No kernel takes these experts' width of 88.


@pytest.mark.parametrize(
    "overrides", [{}, LLAMA_PARTS, {"position": "alibi"}, {"attention": "mamba2"}, SEQ2SEQ], ids=str
)
def test_decode_step_reads_only_its_token_ids_on_the_host(overrides, lookahead):
    engine = zoo.Engine(build_tiny_model(**overrides), frozen_model=True)
    for options in OPTIONS:
        engine.submit("ab", max_new_tokens=10, ignore_end=True, **options)
    for _ in range(2):
        engine.step()
    with HostReadCounter() as counter:
        for _ in range(3):
            engine.step()
    assert counter.reads == [("tolist", len(OPTIONS))] * 3


def test_next_step_is_queued_before_the_token_ids_are_read(lookahead, monkeypatch):
    events = []
    run_graph, wait_for_ids = ModelRunner._run_graph, TokenTransfer.wait_for_ids
    monkeypatch.setattr(ModelRunner, "_run_graph", lambda *args: events.append("step") or run_graph(*args))
    monkeypatch.setattr(TokenTransfer, "wait_for_ids", lambda self: events.append("read") or wait_for_ids(self))
    build_tiny_model().generate("ab", max_new_tokens=4)
    assert events == ["step", "read"] * 3 + ["read"]


@pytest.mark.parametrize("overrides", [{}, {"attention": "gated_deltanet"}, SEQ2SEQ], ids=str)
def test_lookahead_leaves_the_tokens_as_they_are(overrides, monkeypatch):
    model = build_tiny_model(**overrides)

    def run_requests():
        engine = zoo.Engine(model, batch_size=3, frozen_model=True)
        requests = []
        for index, options in enumerate(OPTIONS * 2):
            stop_tokens = list(range(index, 256, 16))
            requests.append(engine.submit("abcde"[: index + 1], max_new_tokens=12, stop_tokens=stop_tokens, **options))
            doomed = engine.submit("ab")
            for _ in range(index % 4):
                engine.step()
            engine.cancel(doomed)
        return [engine.finish(request)[0].token_ids for request in requests]

    expected = run_requests()
    monkeypatch.setattr(ModelRunner, "supports_lookahead", True)
    assert run_requests() == expected


def test_padded_batch_leaves_the_tokens_as_they_are(monkeypatch):
    model = build_tiny_model(attention="gated_deltanet")
    prompts = ["a", "bc", "def"]
    expected = model.generate_batch(prompts, max_new_tokens=6)
    monkeypatch.setattr(torch, "compile", lambda graph_module, **options: graph_module)
    assert model.generate_batch(prompts, max_new_tokens=6, compile=True) == expected
    assert [key[1][0] for key in get_graph_cache(model).graphs.compiled_steps] == [4]
