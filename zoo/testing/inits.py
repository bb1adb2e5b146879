"""Checks of weight initializers."""

import torch

from zoo.testing.assertions import assert_true
from zoo.testing.part_under_test import PartUnderTest


def fills_weights_from_its_generator_alone(part: PartUnderTest) -> None:
    """`linear` and `embedding` set every value, and one seed gives one result."""
    init = part.create_instance(part.model.variant.stacks["decoder"].settings)
    addresses = {"linear": "decoder.0.attention.0.out.weight", "embedding": "embedding.weight"}
    for method, address in addresses.items():
        first, second = torch.full((2, 24, 16), torch.nan)
        for weight in (first, second):
            getattr(init, method)(weight, address, torch.Generator().manual_seed(1))
        assert_true(first.isfinite().all(), f"{method} leaves values unset. Fill `weight` in place.")
        assert_true(torch.equal(first, second), f"{method} gives two results for one seed. Draw from `generator`.")
