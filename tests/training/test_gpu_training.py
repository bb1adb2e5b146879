"""Training on a CUDA GPU, compared with the CPU and with steps that run in Python."""

import warnings

import pytest
import torch

import zoo
from support import ARITHMETIC_CORPUS, SEQ2SEQ, assert_same_weights, build_tiny_model, get_losses
from support.training import PAIRS, StepCallback, create_interrupt
from zoo.training.captured_step import SYNCHRONIZATION_WARNING
from zoo_plugins.training.language_modeling import LanguageModeling

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA GPU")

OPTIONS = {"steps": 8, "batch_size": 4, "lr": 0.003, "eval_every": 4, "precision": "float32"}
DOCUMENTS = [ARITHMETIC_CORPUS[start : start + 40 + start % 90] for start in range(0, 12000, 101)]


class UncapturedLanguageModeling(LanguageModeling):
    """A subclass does not inherit `supports_graph_capture`."""


@pytest.fixture(autouse=True)
def cuda_fast_path(monkeypatch):
    monkeypatch.setenv("ZOO_CUDA_FAST_PATH", "1")


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been replayed. Sample text, which has graphs of its own, is not generated."""
    replayed_graphs = []
    replay = torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        replayed_graphs.append(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    monkeypatch.setattr("zoo.training.loop.generate_sample_text", lambda *args: "")
    return replayed_graphs


@pytest.mark.parametrize(
    ("overrides", "data", "options"),
    [
        ({}, ARITHMETIC_CORPUS, {}),
        ({"vocab_size": 259, "position": "rotary"}, ARITHMETIC_CORPUS, {"micro_batch_size": 3, "clip": 0.1}),
        ({"attention.window": 8}, DOCUMENTS, {"lr_multipliers": {"embedding": 3.0}}),
        ({}, PAIRS, {"trainer": {"type": "lm", "z_loss": 0.01}, "packing": False}),
        (SEQ2SEQ, [{"source": row["prompt"], "target": row["completion"]} for row in PAIRS], {}),
    ],
)
def test_captured_steps_match_the_cpu(overrides, data, options, replays):
    expected = zoo.train(build_tiny_model(**overrides), data, **OPTIONS | options)
    actual = zoo.train(build_tiny_model(**overrides).cuda(), data, **OPTIONS | options)
    assert len(replays) >= 6
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=2e-3)
    assert actual.val_loss == pytest.approx(expected.val_loss, abs=2e-3)


@pytest.mark.parametrize("options", [{"optimizer": "muon"}, {"lora": True}, {"precision": "bfloat16"}])
def test_captured_steps_match_uncaptured_steps_with_dropout(options, replays):
    build_tiny_model(drop_rate=0.2).save("base")
    options = OPTIONS | options | {"device": "cuda"}
    expected = zoo.train("base", ARITHMETIC_CORPUS, trainer=UncapturedLanguageModeling, **options)
    assert replays == []
    actual = zoo.train("base", ARITHMETIC_CORPUS, **options)
    assert len(replays) == 7
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=5e-3)


@pytest.mark.parametrize("trainer", ["lm", UncapturedLanguageModeling])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_step_synchronizes_once(trainer, optimizer):
    callbacks = [
        StepCallback(4, lambda: torch.cuda.set_sync_debug_mode("warn")),
        StepCallback(7, lambda: torch.cuda.set_sync_debug_mode("default")),
    ]
    options = OPTIONS | {"eval_every": 8, "micro_batch_size": 2, "trainer": trainer, "optimizer": optimizer}
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        zoo.train(build_tiny_model().cuda(), DOCUMENTS, loggers=callbacks, **options)
    assert sum(SYNCHRONIZATION_WARNING in str(warning.message) for warning in caught_warnings) == 3


def test_resumed_run_matches_an_uninterrupted_run():
    build_tiny_model(drop_rate=0.2).save("base")
    options = OPTIONS | {"device": "cuda", "optimizer": "muon"}
    expected = zoo.train("base", ARITHMETIC_CORPUS, **options)
    interrupt = create_interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        zoo.train("base", ARITHMETIC_CORPUS, "run", loggers=[interrupt], **options)
    actual = zoo.train("base", ARITHMETIC_CORPUS, "run", resume=True, **options)
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=1e-3)
    assert_same_weights(zoo.load("run", device="cuda"), actual.model)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_non_finite_captured_step_leaves_the_weights_finite(optimizer, replays):
    model = build_tiny_model().cuda()
    corrupt_weight = StepCallback(3, lambda: model.decoder.final_norm.weight.data.fill_(torch.nan))
    with pytest.raises(zoo.DivergenceError, match="at step 4"):
        zoo.train(model, ARITHMETIC_CORPUS, loggers=[corrupt_weight], optimizer=optimizer, **OPTIONS)
    assert len(replays) == 3
    non_finite = [address for address, tensor in model.tensors().items() if not tensor.isfinite().all()]
    assert non_finite == ["decoder.final_norm.weight"]


def test_hook_added_during_a_run_fires_at_every_later_step(replays):
    model = build_tiny_model().cuda()
    calls = []
    block = model.get_blocks()[0]
    add_hook = StepCallback(3, lambda: block.register_forward_hook(lambda *args: calls.append(block.training)))
    zoo.train(model, ARITHMETIC_CORPUS, loggers=[add_hook], **OPTIONS)
    assert len(replays) == 2
    assert calls.count(True) == 5


def test_model_that_synchronizes_trains_without_graphs(replays):
    class DataDependentActivation(zoo.Activation):
        supports_graph_capture = True

        def forward(self, x):
            return x.relu() + 0 * x[x > 0].sum()

    result = zoo.train(build_tiny_model(activation=DataDependentActivation).cuda(), ARITHMETIC_CORPUS, **OPTIONS)
    assert replays == []
    assert result.steps == 8


def test_distillation_matches_the_cpu():
    results = [
        zoo.distill(build_tiny_model().to(device), build_tiny_model(seed=1).to(device), PAIRS, hidden=1.0, **OPTIONS)
        for device in ("cpu", "cuda")
    ]
    assert get_losses(results[1]) == pytest.approx(get_losses(results[0]), abs=2e-3)


@pytest.mark.parametrize("checkpoint_activations", [False, True])
def test_compiled_flex_attention_matches_the_cpu(checkpoint_activations):
    overrides = {"vocab_size": 259, "context_length": 256, "emb_dim": 64, "attention.n_kv_heads": 2}
    overrides["layers.1.attention.window"] = 24
    expected = zoo.train(build_tiny_model(**overrides), DOCUMENTS, **OPTIONS)
    options = OPTIONS | {"compile": True, "checkpoint_activations": checkpoint_activations}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        actual = zoo.train(build_tiny_model(**overrides).cuda(), DOCUMENTS, **options)
    assert any(event.key.startswith("triton_tem_") for event in profile.key_averages())
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=5e-3)
