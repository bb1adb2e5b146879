"""The built-in stacks."""

import pytest
import torch

from support import assert_close, build_tiny_model

IDS = torch.tensor([[1, 2, 3]])


def record_block_calls(model):
    """Run `model`, and return the index, input and output of each block call."""
    calls = []
    for index, block in enumerate(model.decoder.blocks):
        block.register_forward_hook(lambda _, args, output, index=index: calls.append((index, args[0], output)))
    model(IDS)
    return zip(*calls, strict=True)


@pytest.mark.parametrize(("layer_count", "skips"), [(4, {2: 1, 3: 0}), (5, {3: 1, 4: 0})])
def test_unet_adds_every_early_output_to_the_mirrored_input(layer_count, skips):
    model = build_tiny_model(stack="unet", n_layers=layer_count)
    _, inputs, outputs = record_block_calls(model)
    for index in range(1, layer_count):
        expected = outputs[index - 1]
        if index in skips:
            expected = expected + model.decoder.stack.skip_weights[skips[index]] * outputs[skips[index]]
        assert_close(inputs[index], expected)


def test_looped_repeats_the_blocks_between_prelude_and_coda():
    stack = {"type": "looped", "loops": 3, "prelude": 1, "coda": 1, "reinject": True}
    indices, inputs, outputs = record_block_calls(build_tiny_model(stack=stack, n_layers=4))
    assert indices == (0, 1, 2, 1, 2, 1, 2, 3)
    assert_close(inputs[3], outputs[2] + outputs[0])
