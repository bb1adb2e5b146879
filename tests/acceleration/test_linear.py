"""An accelerated layer is still an ordinary torch layer."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from support import assert_close, build_tiny_model
from zoo.acceleration.linear import accelerate_model, has_builtin_forward


def create_accelerated(module):
    accelerate_model(module)
    return module


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_torch_dynamic_quantization_finds_every_linear_layer():
    model = build_tiny_model()
    quantized = torch.ao.quantization.quantize_dynamic(model.decoder, {nn.Linear})
    assert sum(isinstance(module, torch.ao.nn.quantized.dynamic.Linear) for module in quantized.modules()) == 8


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copy_uses_its_local_weights(duplicate):
    layer = duplicate(original := create_accelerated(nn.Linear(16, 4, bias=False)))
    nn.init.zeros_(original.weight)
    assert has_builtin_forward(layer)
    assert_close(layer(torch.ones(16)), layer.weight.sum(1))


def test_replaced_class_is_honored():
    class DoubledLinear(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer = create_accelerated(nn.Linear(16, 4, bias=False))
    layer.__class__ = DoubledLinear
    assert not has_builtin_forward(layer)
    assert_close(layer(torch.ones(16)), 2 * layer.weight.sum(1))


def test_layer_is_freed_without_garbage_collection():
    gc.disable()
    try:
        reference = weakref.ref(create_accelerated(nn.Linear(16, 4)))
        assert reference() is None
    finally:
        gc.enable()


def test_accelerated_layers_compile_to_one_graph():
    layers = create_accelerated(nn.Sequential(nn.Linear(16, 4), nn.Dropout(0.5))).eval()
    x = torch.randn(2, 16)
    assert_close(torch.compile(layers, backend="eager", fullgraph=True)(x), layers(x))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_the_requested_fraction_and_rescales_the_rest(rate):
    output = create_accelerated(nn.Dropout(rate))(torch.ones(100_001))
    assert (output == 0).float().mean() == pytest.approx(rate, abs=0.01)
    assert output.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)


@pytest.mark.parametrize("approximate", ["tanh", "none"])
@pytest.mark.parametrize("shape", [(1, 300, 1024), (3, 7, 13001), (2, 5)])
def test_gelu_matches_torch(shape, approximate):
    layer = nn.GELU(approximate)
    accelerate_model(layer)
    x = torch.randn(shape) * 4
    with torch.no_grad():
        torch.testing.assert_close(layer(x), nn.functional.gelu(x, approximate=approximate))
