"""Each kind of parallelism, with two real processes on gloo, compared with one process."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import zoo
from support import assert_close, build_tiny_model, compute_logits, run_python
from support.training import PAIRS, PARALLEL_MODES, PARALLEL_OPTIONS, ProjectionTrainer, create_interrupt
from zoo.training.run_directory import RunDirectory

FSDP_CASES = {
    "muon": {"optimizer": "muon", "lr_multipliers": {"decoder.1": 2.0}},
    "lora": {"lora": True},
    "adapter": {"lora": True, "adapter_only": True},
    "early-best": {"lr": 0.3, "warmup": 5},
    "scratch": {"from_scratch": True},
    "cross-layer": {"model": "looped", "checkpoint_activations": True},
}


def run_training(model="base", out=None, **options):
    return zoo.train(model, PAIRS, out, **PARALLEL_OPTIONS | options)


@pytest.fixture(scope="module")
def worker_directory(tmp_path_factory):
    """The directory in which two processes have run `parallel_worker.py`."""
    directory = tmp_path_factory.mktemp("parallel")
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_CACHE", str(directory / "cache"))
        build_tiny_model(feedforward="gated").save("base")
        build_tiny_model(stack="looped", attention={"type": "value_mix", "residual": True}).save("looped")
        Path("cases.json").write_text(json.dumps(FSDP_CASES))
        for mode in PARALLEL_MODES:
            with pytest.raises(KeyboardInterrupt):
                run_training(out=f"{mode}-resumed", loggers=[create_interrupt(3, signal.SIGTERM)])
        run_workers()
    return directory


def run_workers():
    command = [sys.executable, str(Path(__file__).with_name("parallel_worker.py"))]
    with Path("workers.log").open("w") as log:
        workers = [subprocess.Popen([*command, rank], stderr=log) for rank in "01"]
    try:
        exit_codes = [worker.wait(timeout=280) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert exit_codes == [0, 0], Path("workers.log").read_text()[-5000:]


@pytest.fixture
def in_worker_directory(worker_directory, monkeypatch):
    monkeypatch.chdir(worker_directory)


def assert_same_model(directory, expected_model):
    assert_close(compute_logits(zoo.load(directory), [1, 2, 3]), compute_logits(expected_model, [1, 2, 3]), 0.01)


def assert_same_run(directory, expected):
    lines = RunDirectory(directory).read_metrics()
    for key in ("loss", "val_loss", "grad_norm"):
        expected_values = [line[key] for line in expected.history if key in line]
        assert [line[key] for line in lines if key in line] == pytest.approx(expected_values, abs=2e-3, rel=2e-3)
    assert_same_model(directory, expected.model)


@pytest.mark.usefixtures("in_worker_directory")
class TestTwoProcesses:
    @pytest.mark.parametrize("mode", PARALLEL_MODES)
    def test_saved_returned_and_passed_models_match_one_process(self, mode):
        expected = run_training()
        assert_same_run(mode, expected)
        for name in ("result-0", "result-1", "passed-0", "passed-1"):
            assert_same_model(f"{mode}-{name}", expected.model)

    @pytest.mark.parametrize("mode", PARALLEL_MODES)
    def test_run_resumes_on_another_number_of_processes(self, mode):
        assert Path(f"{mode}-interrupted/checkpoints/step-3").is_dir()
        run_training(out=f"{mode}-interrupted", resume=True)
        expected = run_training()
        assert_same_run(f"{mode}-interrupted", expected)
        assert_same_run(f"{mode}-resumed", expected)

    @pytest.mark.parametrize("name", FSDP_CASES)
    def test_fsdp_matches_one_process(self, name):
        expected = run_training(**FSDP_CASES[name])
        assert name != "early-best" or expected.best_step < expected.steps
        assert_same_run(name, expected)

    def test_fsdp_saves_the_parameters_of_the_trainer(self):
        expected = run_training(trainer=ProjectionTrainer)
        actual = zoo.load_trainer("trainer", trainer_class=ProjectionTrainer)
        torch.testing.assert_close(actual.state_dict(), expected.trainer.state_dict(), atol=1e-3, rtol=0)

    def test_fsdp_loads_one_block_at_a_time(self):
        assert json.loads(Path("report-1.json").read_text())["whole_block_count"] == 1

    def test_process_group_without_a_cpu_backend_works(self):
        assert_same_run("no-cpu-backend", run_training())

    @pytest.mark.parametrize(
        ("name", "message"),
        [
            ("scalar", r"cannot shard model\.decoder\.final_norm\.gain"),
            ("lora", 'lora=True requires parallel="ddp" or "fsdp"'),
            ("one layer", "n_layers=1 and world_size=2"),
            ("unet", "runs each block once in order"),
            ("shared", "cannot pass shared tensors"),
        ],
    )
    def test_unsupported_combination_is_rejected(self, name, message):
        assert re.search(message, json.loads(Path("report-0.json").read_text())["errors"][name])


def test_command_runs_under_torchrun_and_prints_once():
    build_tiny_model().save("base")
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    command = "-m zoo distill base --teacher base --set activation=relu --data pairs.jsonl --out run --steps 2 --json"
    process = run_python(*torchrun.split(), *command.split(), "--parallel", "fsdp", timeout=280)
    assert process.returncode == 0, process.stderr[-3000:]
    assert json.loads(process.stdout)["steps"] == 2
