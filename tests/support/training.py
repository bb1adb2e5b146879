"""Data and loggers for the tests of training."""

import signal

from torch import nn

import zoo

PAIRS = [{"prompt": f"{number}:", "completion": "ab" * (number % 9)} for number in range(60)]
PARALLEL_MODES = ["ddp", "fsdp", "tensor", "pipeline"]
PARALLEL_OPTIONS = {"steps": 6, "batch_size": 4, "micro_batch_size": 1, "lr": 0.003, "eval_every": 2, "block_size": 32}


class ProjectionTrainer(zoo.Trainer):
    """A trainer with parameters of its own: it regresses the target id from the hidden state."""

    def __init__(self, model):
        super().__init__()
        self.projection = nn.Linear(model.variant["emb_dim"], 1)

    def loss(self, model, hidden, batch):
        errors = self.projection(hidden)[..., 0] - batch.targets / 100
        return errors[batch.scored].square().sum()


class StepCallback:
    """A logger that calls `callback` once, after step `step`."""

    def __init__(self, step, callback):
        self.step = step
        self.callback = callback

    def log(self, metrics):
        if metrics["step"] == self.step and "loss" in metrics:
            self.callback()


def create_interrupt(step, signal_number=signal.SIGINT):
    """Return a logger that sends this process a signal after step `step`."""
    return StepCallback(step, lambda: signal.raise_signal(signal_number))
