import json

import pytest

import zoo
from support import build_tiny_model, raises_zoo_error, run_cli
from zoo.evaluation import bench as bench_module


def test_rates_are_the_generated_tokens_over_the_elapsed_time(monkeypatch):
    """The clock advances 10 ms for each prompt token and 250 ms for each generated token."""
    clock = {"seconds": 0.0}
    generate = zoo.Model.generate

    def generate_and_advance_clock(model, prompt_ids, **options):
        completion = generate(model, prompt_ids, **options)
        clock["seconds"] += 0.01 * len(prompt_ids) + 0.25 * len(completion.token_ids)
        return completion

    def read_counters():
        return bench_module._Usage(clock["seconds"], 2 * clock["seconds"], 3 * clock["seconds"])

    monkeypatch.setattr(zoo.Model, "generate", generate_and_advance_clock)
    monkeypatch.setattr(bench_module, "_read_counters", read_counters)
    timings = zoo.bench(build_tiny_model(), prompt_tokens=25, new_tokens=8)
    assert timings.prompt_tokens_per_second == pytest.approx(25 / 0.5)
    assert timings.tokens_per_second == pytest.approx(8 / 2.01)
    assert timings.cpu_seconds_per_token == pytest.approx(2 * 2.01 / 8)
    assert timings.joules_per_token == pytest.approx(3 * 2.01 / 8)
    assert timings.warm_up_seconds == pytest.approx(2.01)


def test_command_reports_positive_measurements():
    build_tiny_model().save("model")
    timings = json.loads(run_cli("bench", "model", "--new-tokens", 4, "--repeats", 1, "--json").stdout)
    assert all(value > 0 for name, value in timings.items() if name != "joules_per_token")


def test_count_below_one_is_rejected():
    with raises_zoo_error("repeats must be at least 1, got 0"):
        zoo.bench(build_tiny_model(), repeats=0)
