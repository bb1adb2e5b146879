"""The assertions that checks use, and the error that they raise."""

import torch
from torch import Tensor


class ContractError(AssertionError):
    """A part violates its contract. The message names the likely cause."""


def assert_true(condition: object, message: str) -> None:
    """Raise `ContractError(message)` unless `condition` is true."""
    if not condition:
        raise ContractError(message)


def assert_close(actual: Tensor, expected: Tensor, message: str) -> None:
    """Raise `ContractError(message)` unless the tensors have one shape and are equal up to float32 rounding."""
    assert_true(actual.shape == expected.shape, message)
    assert_true(torch.allclose(actual, expected, rtol=1e-3, atol=2e-4), message)
