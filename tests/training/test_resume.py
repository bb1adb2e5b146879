"""A run resumes exactly, and a run directory never loses a model."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import zoo
from support import ARITHMETIC_CORPUS, assert_same_weights, build_tiny_model, get_losses, raises_zoo_error
from support.training import StepCallback, create_interrupt
from zoo_plugins.training.language_modeling import LanguageModeling

OPTIONS = {"steps": 12, "batch_size": 4, "eval_every": 4}
PLUGIN_SOURCE = """
import zoo

class ScaledReLU(zoo.Activation):
    def forward(self, x):
        return {scale} * x.relu()

@zoo.hookimpl
def zoo_register(registry):
    registry.add("activation", "scaled_relu", ScaledReLU)
"""


def list_checkpoints(run_directory):
    return [path.name for path in Path(run_directory, "checkpoints").iterdir()]


@pytest.mark.parametrize(
    ("signal_number", "options"),
    [
        (signal.SIGINT, {}),
        (signal.SIGTERM, {"optimizer": "muon", "lr_multipliers": {"decoder.1": 2.0}}),
        (signal.SIGINT, {"lora": True}),
        (signal.SIGTERM, {"lr": 3.0}),  # The best step is an early one.
    ],
)
def test_signal_saves_and_the_resumed_run_equals_an_uninterrupted_run(signal_number, options):
    build_tiny_model(drop_rate=0.2).save("base")
    options = OPTIONS | options
    expected = zoo.train("base", ARITHMETIC_CORPUS, "uninterrupted", **options)
    with pytest.raises(KeyboardInterrupt):
        zoo.train("base", ARITHMETIC_CORPUS, "run", loggers=[create_interrupt(9, signal_number)], **options)
    assert list_checkpoints("run") == ["step-9"]
    zoo.load("run")

    actual = zoo.train("base", ARITHMETIC_CORPUS, "run", resume=True, **options)
    assert get_losses(actual) == get_losses(expected)
    assert actual.val_loss == expected.val_loss
    assert_same_weights("run", "uninterrupted")
    assert_same_weights(actual.model, expected.model)


def test_run_killed_at_random_moments_resumes_to_the_same_weights():
    build_tiny_model(drop_rate=0.2).save("base")
    Path("sums.txt").write_text(ARITHMETIC_CORPUS)
    command = [sys.executable, "-m", "zoo", "train", "base", "--data", "sums.txt", "--steps", "100", "--resume"]
    command += ["--save-every", "1", "--batch-size", "2", "--threads", "1", "--out"]  # Saving takes most of its time.
    subprocess.run([*command, "uninterrupted"], check=True, capture_output=True)
    rng = random.Random(0)
    metrics_path = Path("run/metrics.jsonl")

    for line_count in (0, 15, 40, 70):
        with subprocess.Popen([*command, "run"], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                if metrics_path.exists() and metrics_path.read_text().count("\n") >= line_count:
                    break
                time.sleep(0.005)
            time.sleep(rng.random() / 20)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        if line_count:
            zoo.load("run")

    subprocess.run([*command, "run"], check=True, capture_output=True)
    assert_same_weights("run", "uninterrupted")
    lines = map(json.loads, metrics_path.read_text().splitlines())
    assert [line["step"] for line in lines if "loss" in line] == list(range(1, 101))


def test_resume_writes_the_model_of_a_run_that_was_killed_after_its_last_checkpoint():
    expected = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", steps=2, batch_size=2)
    Path("run/zoo.toml").unlink()
    Path("run/model.safetensors").unlink()
    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", resume=True)
    assert_same_weights("run", expected.model)


def test_non_finite_loss_does_not_overwrite_the_checkpoint():
    model = build_tiny_model()
    corrupt_weight = StepCallback(6, lambda: model.decoder.final_norm.weight.data.fill_(float("nan")))
    with pytest.raises(zoo.DivergenceError, match=r"at step 7 the loss is not finite\. Lower lr"):
        zoo.train(model, ARITHMETIC_CORPUS, "run", **OPTIONS, save_every=5, loggers=[corrupt_weight])
    assert list_checkpoints("run") == ["step-5"]
    assert all(tensor.isfinite().all() for tensor in zoo.load("run").tensors().values())


@pytest.mark.parametrize(
    ("seed", "data", "options", "difference"),
    [
        (1, ARITHMETIC_CORPUS, {}, "weights"),
        (0, ARITHMETIC_CORPUS + "!", {}, "data"),
        (0, ARITHMETIC_CORPUS, {"lr": 0.5}, "lr"),
        (0, ARITHMETIC_CORPUS, {"trainer": {"type": "lm", "z_loss": 0.1}}, "trainer"),
    ],
    ids=["weights", "data", "lr", "trainer"],
)
def test_resume_rejects_a_different_run(seed, data, options, difference):
    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", steps=1, batch_size=2)
    with raises_zoo_error(f"another run, which differs in: {difference}"):
        zoo.train(build_tiny_model(seed=seed), data, "run", resume=True, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [("run.json", '{"format": 1}'), ("metrics.jsonl", "step\n"), ("checkpoints/step-1/progress.json", '{"stp": 1}')],
)
def test_resume_names_a_damaged_file(name, content):
    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", steps=1, batch_size=2)
    Path("run", name).write_text(content)
    with raises_zoo_error(name):
        zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", resume=True)


def test_resume_may_add_steps():
    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", steps=2, batch_size=2)
    assert zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", resume=True, steps=4).steps == 4


def test_resume_rejects_a_saved_model_that_is_not_a_run():
    build_tiny_model().save("saved")
    with raises_zoo_error("already exists, and is not a run"):
        zoo.train("saved", ARITHMETIC_CORPUS, "saved", resume=True)


def test_resume_without_checkpoints_fails_and_keeps_the_model():
    expected = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", steps=3, batch_size=2)
    shutil.rmtree("run/checkpoints")
    with raises_zoo_error("no checkpoint.*zoo train run --data"):
        zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", resume=True, steps=1)
    assert_same_weights("run", expected.model)


@pytest.mark.parametrize("resume", [False, True])
def test_run_that_finishes_while_another_is_starting_is_not_overwritten(resume):
    finished_runs = []

    class SlowStartingTrainer(LanguageModeling):
        def __init__(self):
            super().__init__()
            if not finished_runs:
                finished_runs.append(zoo.train(build_tiny_model(seed=1), ARITHMETIC_CORPUS, "run", steps=1))

    with raises_zoo_error("another run has written to run"):
        zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", resume=resume, steps=2, trainer=SlowStartingTrainer)
    assert_same_weights("run", finished_runs[0].model)


def test_directory_of_an_active_run_is_locked():
    def resume_concurrently():
        with raises_zoo_error("another process is training in run"):
            zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", resume=True)

    zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, "run", steps=2, loggers=[StepCallback(1, resume_concurrently)])


def test_resume_rejects_edited_plugin_source_unless_the_run_has_no_fingerprint():
    def train_with_plugin(scale, steps):
        Path("plugin.py").write_text(PLUGIN_SOURCE.format(scale=scale))
        model = build_tiny_model(activation="scaled_relu", plugins=[Path("plugin.py")])
        return zoo.train(model, ARITHMETIC_CORPUS, "run", resume=True, steps=steps, batch_size=2)

    train_with_plugin(scale=1, steps=1)
    assert train_with_plugin(scale=1, steps=2).steps == 2
    with raises_zoo_error("differs in: the source code of activation/scaled_relu"):
        train_with_plugin(scale=20, steps=3)

    record = json.loads(Path("run/run.json").read_text())
    del record["plugin_sources"]
    Path("run/run.json").write_text(json.dumps(record))
    assert train_with_plugin(scale=20, steps=3).steps == 3


def test_run_inside_the_data_directory_is_not_data():
    Path("data").mkdir()
    Path("data/sums.txt").write_text(ARITHMETIC_CORPUS)
    expected = zoo.train(build_tiny_model(), Path("data"), **OPTIONS)
    with pytest.raises(KeyboardInterrupt):
        zoo.train(build_tiny_model(), Path("data"), "data/run", loggers=[create_interrupt(5)], **OPTIONS)
    actual = zoo.train(build_tiny_model(), Path("data"), "data/run", resume=True, **OPTIONS)
    assert get_losses(actual) == get_losses(expected)


def test_adapter_trained_on_an_adapter_opens():
    build_tiny_model().save("base")
    options = {"steps": 2, "batch_size": 2, "lr": 0.01, "lora": True, "adapter_only": True}
    zoo.train("base", ARITHMETIC_CORPUS, "first", **options)
    result = zoo.train("first", ARITHMETIC_CORPUS, "second", **options)
    assert_same_weights("second", result.model, 1e-6)


def test_second_adapter_on_a_quantized_model_is_saved_with_the_first():
    zoo.quantize(build_tiny_model(), "int8").save("base")
    options = {"steps": 2, "batch_size": 2, "lr": 0.01, "lora": True, "lora_rank": 2, "lora_alpha": 4.0}
    zoo.train("base", ARITHMETIC_CORPUS, "first", **options)
    result = zoo.train("first", ARITHMETIC_CORPUS, "second", **options)
    assert result.model.tensors()["decoder.0.attention.0.qkv.weight.down"].shape == (4, 32)
    assert_same_weights("second", result.model)
