import pytest

from zoo.acceleration import capture


@pytest.fixture(autouse=True)
def capture_early(monkeypatch):
    monkeypatch.setitem(capture.CAPTURE_WARMUP_STEPS, "cpu", 1)


@pytest.fixture
def default_speculation(monkeypatch):
    """Make the default drafter run on a tiny model, at a fixed draft length."""
    monkeypatch.setattr("zoo_plugins.decoding.drafters.MIN_WEIGHT_BYTES", 0)
    monkeypatch.setattr("zoo.acceleration.draft_weights.BREAK_EVEN_TOKENS", 0)
    monkeypatch.setattr("zoo.generation.speculative.Speculator._compute_best_draft_length", lambda *_: 4)
