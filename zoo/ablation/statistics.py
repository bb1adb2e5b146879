"""Tests whether an arm differs from the baseline by more than the variation between seeds."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

from zoo.errors import import_optional

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """An arm's loss minus the baseline's."""

    mean: float
    margin: float | None  # Half the width of the confidence interval, or None with one seed.

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "one seed cannot tell"
        if abs(self.mean) <= self.margin:
            return "no clear difference"
        return "better" if self.mean < 0 else "worse"


def compute_paired_difference(arm_losses: list[float], baseline_losses: list[float]) -> Difference:
    """Return Student's interval on the differences seed by seed, in which the noise that both share cancels."""
    differences = [arm - baseline for arm, baseline in zip(arm_losses, baseline_losses, strict=True)]
    seed_count = len(differences)
    if seed_count < 2:
        return Difference(differences[0], margin=None)
    t_quantile = import_optional("scipy.special", "reports").stdtrit(seed_count - 1, (1 + CONFIDENCE) / 2)
    return Difference(fmean(differences), margin=float(t_quantile) * stdev(differences) / math.sqrt(seed_count))
