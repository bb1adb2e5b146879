"""Learning-rate schedules. Each starts with a linear warmup."""

import math

import zoo
from zoo_plugins.options import Fraction


class Constant(zoo.Schedule):
    """A linear warmup, then a constant learning rate."""

    def __init__(self, steps: int, warmup: int) -> None:
        self.steps = steps
        self.warmup = warmup

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return (step + 1) / (self.warmup + 1)
        progress = (step - self.warmup) / max(self.steps - self.warmup, 1)
        return self.compute_decay(progress)

    def compute_decay(self, progress: float) -> float:
        """Return the learning-rate multiplier when the fraction `progress` of the steps after the warmup is done."""
        return 1.0


class Cosine(Constant):
    """A linear warmup, then cosine decay to the fraction `floor` of the peak learning rate."""

    def __init__(self, steps: int, warmup: int, *, floor: Fraction = 0.1) -> None:
        super().__init__(steps, warmup)
        self.floor = floor

    def compute_decay(self, progress: float) -> float:
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(Constant):
    """A linear warmup, a constant learning rate, then linear decay to zero over the final fraction `decay`."""

    def __init__(self, steps: int, warmup: int, *, decay: Fraction = 0.2) -> None:
        super().__init__(steps, warmup)
        self.decay = decay

    def compute_decay(self, progress: float) -> float:
        if self.decay == 0:
            return 1.0
        return min((1 - progress) / self.decay, 1.0)
