import random

import pytest

from zoo.ablation.statistics import compute_paired_difference


@pytest.mark.parametrize("seed_count", [3, 5])
def test_false_positive_rate_is_five_percent(seed_count):
    rng = random.Random(0)
    trial_count = 4000
    false_positive_count = 0
    for _ in range(trial_count):
        shared_noise = [rng.gauss(2, 0.1) for _ in range(seed_count)]
        arm, baseline = ([loss + rng.gauss(0, 0.01) for loss in shared_noise] for _ in range(2))
        false_positive_count += compute_paired_difference(arm, baseline).verdict != "no clear difference"
    assert 0.04 < false_positive_count / trial_count < 0.06
