import copy
import pickle

import pytest
import torch
from torch import nn

from support import assert_close, raises_zoo_error
from zoo.acceleration.linear import accelerate_model
from zoo.quantization.compact_weight import CompactWeight, widen_compact_weights

TOKEN_IDS = torch.tensor([[1, 5, 19]])


@pytest.fixture
def stored():
    return torch.randn(20, 32).bfloat16()


@pytest.fixture
def model(stored):
    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 20, bias=False))
    accelerate_model(model)
    model[0].weight = model[1].weight = CompactWeight.create_parameter(stored)
    return model


def test_layers_compute_in_float32(model, stored):
    with torch.no_grad():
        assert_close(model(TOKEN_IDS), stored.float()[TOKEN_IDS] @ stored.float().T)


def test_weight_reads_as_float32(model, stored):
    weight = model[1].weight
    assert weight.dtype is torch.float32
    assert torch.equal(weight.T * 3, stored.float().T * 3)


@pytest.mark.parametrize("edit", [lambda weight: weight.data.mul_(2), lambda weight: weight.__setitem__(0, 1.0)])
def test_in_place_edit_is_rejected(model, edit):
    with raises_zoo_error("read-only"):
        edit(model[1].weight)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_stays_compact_and_tied(model, duplicate):
    duplicated = duplicate(model)
    assert isinstance(duplicated[0].weight, CompactWeight)
    assert duplicated[0].weight is duplicated[1].weight
    assert torch.equal(duplicated(TOKEN_IDS), model(TOKEN_IDS))


def test_widening_gives_a_trainable_tied_parameter(model, stored):
    widen_compact_weights(model)
    assert model[0].weight is model[1].weight
    assert model[0].weight.requires_grad
    assert torch.equal(model[0].weight, stored.float())
