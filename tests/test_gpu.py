"""Each job on a GPU gives what it gives on the CPU. The tests of training are in tests/training."""

import copy
import json
import threading
from pathlib import Path

import pytest
import torch

import zoo
from support import ARITHMETIC_CORPUS, SEQ2SEQ, assert_close, build_tiny_model, import_example, run_cli
from support.decoding import BUILTIN_PARTS, LLAMA_PARTS, build_model_with_part, list_step_graphs
from zoo.acceleration.graph_cache import get_graph_cache

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

PROMPTS = ["one", "a longer prompt", "one more"]
OPTIONS = [
    {"top_p": 0.9, "temperature": 0.8, "seed": 1, "n": 2},
    {"top_k": 5, "min_p": 0.01, "typical_p": 0.9, "eta_cutoff": 0.001, "top_h": 0.9, "seed": 1},
    {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5, "no_repeat_ngram": 2},
    {"temperature": 0.0},
    {"logit_bias": {7: 3.0, 9: -100.0}, "min_new_tokens": 5, "stop_tokens": [7]},
    {"beams": 3},
    {"draft": "ngram"},
    {"regex": "[ab]+", "stop_tokens": [0], "logprobs": 2},
]


def copy_to_gpu(model):
    return copy.deepcopy(model).cuda()


def generate_ids(model, **options):
    return [completion.token_ids for completion in model.generate_batch(PROMPTS, max_new_tokens=12, **options)]


def assert_steps_are_captured(model):
    graphs = list_step_graphs(model)
    assert graphs and None not in graphs


@pytest.fixture(autouse=True)
def enable_fast_path(monkeypatch):
    monkeypatch.setenv("ZOO_CUDA_FAST_PATH", "1")


@pytest.fixture
def corpus_path():
    Path("corpus.txt").write_text(ARITHMETIC_CORPUS)
    return "corpus.txt"


@pytest.mark.parametrize("part", BUILTIN_PARTS)
def test_builtin_part_decodes_from_a_cuda_graph(part):
    model = build_model_with_part(part)
    gpu_model = copy_to_gpu(model)
    assert generate_ids(gpu_model, ignore_end=True) == generate_ids(model, ignore_end=True)
    assert_steps_are_captured(gpu_model)


@pytest.mark.parametrize(
    "overrides", [LLAMA_PARTS, SEQ2SEQ, {"attention": "mamba2"}], ids=["llama", "seq2seq", "mamba2"]
)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_decoding_options_match_the_cpu(overrides, options):
    model = build_tiny_model(**overrides)
    assert generate_ids(copy_to_gpu(model), **options) == generate_ids(model, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: next(iter(options)))
def test_eager_decoding_matches_the_cpu(options, monkeypatch):
    model = build_tiny_model(**LLAMA_PARTS)
    expected = generate_ids(model, **options)
    monkeypatch.setenv("ZOO_KERNELS", "0")
    gpu_model = copy_to_gpu(model)
    assert generate_ids(gpu_model, **options) == expected
    assert list_step_graphs(gpu_model) == []


def test_requests_with_different_options_share_a_batch():
    def run_requests(model):
        engine = zoo.Engine(model, frozen_model=True)
        requests = [engine.submit("one", max_new_tokens=12, **options) for options in OPTIONS]
        return [engine.finish(request)[0].token_ids for request in requests]

    model = build_tiny_model()
    assert run_requests(copy_to_gpu(model)) == run_requests(model)


@pytest.mark.parametrize("overrides", [{"attention.window": 7}, {"position": "alibi"}], ids=str)
def test_graphs_follow_a_growing_cache(overrides, monkeypatch):
    monkeypatch.setattr("zoo.generation.model_runner.MAX_RESERVED_LENGTH", 128)
    model = build_tiny_model(context_length=1100, **overrides)
    gpu_model = copy_to_gpu(model)
    for length in (120, 1015, 5):
        options = {"max_new_tokens": 16, "temperature": 1.0, "seed": 0}
        assert gpu_model.generate("a" * length, **options) == model.generate("a" * length, **options)


def test_decode_step_makes_no_implicit_synchronization():
    engine = zoo.Engine(copy_to_gpu(build_tiny_model(**LLAMA_PARTS)), frozen_model=True)
    requests = [engine.submit(prompt, max_new_tokens=20, top_p=0.9, repetition_penalty=1.1) for prompt in PROMPTS]
    for _ in range(5):
        engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(request.outputs[0].token_ids) for request in requests] == [10] * 3


def test_second_call_reuses_the_graphs():
    model = copy_to_gpu(build_tiny_model())
    expected = generate_ids(model, top_p=0.9, seed=0)
    entries = dict(get_graph_cache(model).graphs.entries)
    assert generate_ids(model, top_p=0.9, seed=0) == expected
    assert get_graph_cache(model).graphs.entries == entries


@pytest.mark.parametrize(
    ("example", "overrides"),
    [
        ("differential-attention", {"attention": "differential"}),
        ("linear-attention", {"attention": "linear"}),
        ("kerple", {"position": "kerple"}),
        ("switch-experts", {"feedforward": "switch"}),
    ],
)
def test_example_plugin_matches_the_cpu(example, overrides):
    model = build_tiny_model(plugins=[import_example(example)], **overrides)
    assert generate_ids(copy_to_gpu(model)) == generate_ids(model)


def test_hook_runs_between_captured_spans():
    def generate_with_hook(model):
        outputs = []
        model.decoder.blocks[0].register_forward_hook(
            lambda *arguments: outputs.append(arguments[2]) or outputs[-1] * 2
        )
        with torch.inference_mode():
            return model.generate("one", max_new_tokens=12), torch.cat(outputs, 1).cpu()

    model = build_tiny_model()
    gpu_model = copy_to_gpu(model)
    (actual, actual_outputs), (expected, expected_outputs) = map(generate_with_hook, (gpu_model, model))
    assert actual == expected
    assert_close(actual_outputs, expected_outputs)
    assert_steps_are_captured(gpu_model)


@pytest.mark.parametrize("reads_host", [True, False])
def test_part_that_wrongly_declares_capture_runs_eagerly(reads_host):
    class DataDependentActivation(zoo.Activation):
        supports_graph_capture = True

        def forward(self, x):
            return x.relu() * (float(x.isfinite().all()) if reads_host else torch.tensor([1.0], device=x.device))

    model = build_tiny_model(activation=DataDependentActivation)
    gpu_model = copy_to_gpu(model)
    assert generate_ids(gpu_model) == generate_ids(model)
    assert list_step_graphs(gpu_model) == [None]


@pytest.mark.parametrize("compiles", [False, True])
def test_captured_step_follows_new_caches_and_edited_weights(compiles, monkeypatch):
    monkeypatch.setattr("zoo.acceleration.compiled_step.CUDA_OPTIONS", {})
    model = build_tiny_model(**LLAMA_PARTS)
    gpu_model = copy_to_gpu(model)
    engines = [zoo.Engine(gpu_model) for _ in range(2)]  # Both caches are alive, so their addresses differ.
    for engine, prompt in zip(engines * 2, [*PROMPTS, "two"], strict=True):
        (completion,) = engine.finish(engine.submit(prompt, max_new_tokens=12, compile=compiles))
        assert completion == model.generate(prompt, max_new_tokens=12)
    for edited_model in (model, gpu_model):
        edited_model.get_blocks()[0].feedforward.down.weight.data *= -1
    assert gpu_model.generate("one", max_new_tokens=12, compile=compiles) == model.generate("one", max_new_tokens=12)


@pytest.mark.parametrize(
    "overrides", [SEQ2SEQ | {"position": "relative"}, {"layers.0.attention": "gated_deltanet"}], ids=["t5", "hybrid"]
)
def test_compiled_step_matches_the_cpu(overrides, monkeypatch):
    monkeypatch.setattr("zoo.acceleration.compiled_step.CUDA_OPTIONS", {})
    model = build_tiny_model(**overrides)
    gpu_model = copy_to_gpu(model)
    assert generate_ids(gpu_model, compile=True) == generate_ids(model)
    assert all(get_graph_cache(gpu_model).graphs.compiled_steps.values())


def test_threads_share_a_model():
    model = build_tiny_model()
    gpu_model = copy_to_gpu(model)
    results = []
    threads = [threading.Thread(target=lambda: results.append(generate_ids(gpu_model))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [generate_ids(model)] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_logprobs_are_close_to_float32(dtype):
    model = build_tiny_model(**LLAMA_PARTS)
    model.save("model")
    completion = zoo.load("model", device="cuda", dtype=dtype).generate("one", max_new_tokens=12, logprobs=0)
    with torch.no_grad():
        logprobs = model(torch.tensor([[*b"one", *completion.token_ids]]))[0, 2:-1].log_softmax(-1)
    actual = torch.tensor([entry.logprob for entry in completion.logprobs])
    assert_close(actual, logprobs[range(12), completion.token_ids], atol=0.25)


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_quantized_model_decodes_without_expanding_its_matrices(method, corpus_path, monkeypatch):
    model = copy_to_gpu(zoo.quantize(build_tiny_model(emb_dim=64), method, data=corpus_path))
    dequantize_rows = zoo.Packed.dequantize_rows
    with monkeypatch.context() as patch:
        patch.setattr(zoo.Packed, "dequantize_rows", lambda self, outputs: dequantize_rows(self, outputs))
        completion = model.generate("one", max_new_tokens=12, logprobs=0)
    assert_steps_are_captured(model)
    logprobs = model(torch.tensor([[*b"one", *completion.token_ids]], device="cuda"))[0, 2:-1].log_softmax(-1).cpu()
    actual = torch.tensor([entry.logprob for entry in completion.logprobs])
    assert_close(actual, logprobs[range(12), completion.token_ids].detach(), atol=0.01)


@pytest.mark.parametrize("method", ["magnitude", "wanda", "layers", "heads", "neurons", "int8", "int4"])
def test_compression_costs_what_it_does_on_the_cpu(method, corpus_path):
    def measure_divergence(model):
        if method.startswith("int"):
            compressed = zoo.quantize(model, method, data=corpus_path)
        else:
            compressed = zoo.prune(model, method, 0.5, data=corpus_path)
        assert compressed.device == model.device
        compressed.save(model.device.type)
        return zoo.compare(model, zoo.load(model.device.type, device=model.device), corpus_path)[1].kl

    model = build_tiny_model(emb_dim=64)
    assert measure_divergence(copy_to_gpu(model)) == pytest.approx(measure_divergence(model), rel=0.2)


def test_trace_matches_the_cpu():
    model = build_tiny_model()
    assert_close(copy_to_gpu(model).trace("hello").residuals[-1].cpu(), model.trace("hello").residuals[-1])


def test_commands_run_on_the_gpu(corpus_path):
    def run_json_command(*arguments, device="cuda"):
        result = run_cli(*arguments, "--device", device, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    training = run_json_command("train", "gpt-tiny", "--set", "tokenizer=chars", "--data", corpus_path, "--out", "run")
    assert training["val_loss"] < 1
    expected = run_json_command("eval", "run", "--data", corpus_path, device="cpu")["perplexity"]
    assert run_json_command("eval", "run", "--data", corpus_path)["perplexity"] == pytest.approx(expected, rel=1e-3)
    assert " make " in run_json_command("generate", "run", "3 and 4")["completions"][0]["text"]
    assert run_json_command("bench", "run")["tokens_per_second"] > 0
    assert run_cli("inspect", "run", "3 and 4", "--out", "page.html", "--device", "cuda").exit_code == 0


def test_study_runs_on_the_gpu(corpus_path):
    rows = zoo.ablate("gpt-tiny", {"block": ["pre_ln", "no_residual"]}, corpus_path, "study", device="cuda", steps=40)
    assert rows[1]["difference"] > 0


def test_export_from_the_gpu_matches_the_model():
    model = build_tiny_model(activation="gelu_tanh")
    zoo.export(copy_to_gpu(model), "exported", format="hf")
    ids = torch.arange(20)[None]
    assert_close(zoo.load("exported", tokenizer="bytes")(ids), model(ids))


def test_server_matches_the_cpu():
    pytest.importorskip("openai")
    from support.server import run_server

    model = build_tiny_model()
    with run_server({"tiny": copy_to_gpu(model)}) as client:
        reply = client.completions.create(model="tiny", prompt=PROMPTS, max_tokens=12, temperature=0)
    expected = [model.generate(prompt, max_new_tokens=12).text for prompt in PROMPTS]
    assert [choice.text for choice in reply.choices] == expected
