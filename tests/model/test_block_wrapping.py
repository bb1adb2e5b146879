"""What training uses to checkpoint blocks and to cut a model into pipeline stages."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import SEQ2SEQ, assert_close, raises_zoo_error
from support.model_properties import build_custom_model
from zoo.model.block_wrapping import find_layer_dependencies, validate_pipeline_support, wrap_block_forwards

IDS = torch.tensor([[1, 2, 3]])


def add_checkpointing(forward):
    return partial(checkpoint, forward, use_reentrant=False)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stack": "unet"}, 'runs each block once in order, got "unet"'),
        ({"attention": {"type": "configurable", "value_residual": True}}, r'ctx.set_shared\("values"\)'),
        ({"attention": "configurable", "layers.1.attention.source_layer": 0}, "reads kv_layer=0"),
    ],
)
def test_pipeline_rejects_dependencies_between_layers(overrides, message):
    model = build_custom_model(**overrides)
    with raises_zoo_error(message):
        validate_pipeline_support(model, find_layer_dependencies(model))


def test_pipeline_stages_compose_to_the_whole_decoder():
    model = build_custom_model(n_layers=3)
    validate_pipeline_support(model, find_layer_dependencies(model))
    x = model.embedding(IDS)
    for layers in (range(2), range(2, 3)):
        x = model.decoder(x, model.context(IDS), layers)
    assert_close(x, model.compute_hidden_states(IDS))


def test_checkpointed_block_runs_twice_and_is_restored():
    model = build_custom_model(**SEQ2SEQ)
    calls = []
    model.decoder.blocks[0].attention.register_forward_pre_hook(lambda *_: calls.append(None))
    dependencies = find_layer_dependencies(model)
    calls.clear()
    with wrap_block_forwards(model, add_checkpointing, dependencies):
        model(IDS, source=IDS).sum().backward()
    assert len(calls) == 2
    assert all("forward" not in vars(block) for block in model.get_blocks())


def test_checkpointing_frees_the_keys_that_no_layer_reads():
    model = build_custom_model(attention="configurable", n_layers=3, **{"layers.2.attention.source_layer": 1})
    dependencies = find_layer_dependencies(model)
    projections = []
    for block in model.decoder.blocks:
        block.attention.qkv.register_forward_hook(
            lambda _module, _args, output: projections.append(weakref.ref(output.untyped_storage()))
        )
    with wrap_block_forwards(model, add_checkpointing, dependencies):
        logits = model(IDS)
        assert [projection() is not None for projection in projections] == [False, True, False]
        logits.sum().backward()
