"""The model as an ordinary PyTorch module."""

import pytest
import torch

from support import SEQ2SEQ, assert_close, build_tiny_model, raises_zoo_error
from support.model_properties import build_custom_model

IDS = torch.tensor([[5, 6, 7, 8], [0, 1, 2, 3]])
MASK = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]])
LAYER_INPUTS = {"layer_inputs": "token_gates", "feedforward": "token_gated"}


def test_input_ids_and_inputs_embeds_give_the_logits_of_positional_ids():
    model = build_tiny_model()
    expected = model(IDS, MASK)
    assert torch.equal(model(input_ids=IDS, attention_mask=MASK), expected)
    assert torch.equal(model(inputs_embeds=model.embedding(IDS), attention_mask=MASK), expected)


def test_part_that_reads_input_ids_requires_them_beside_inputs_embeds():
    model = build_custom_model(**LAYER_INPUTS)
    embeddings = model.embedding(IDS)
    assert torch.equal(model(input_ids=IDS, inputs_embeds=embeddings), model(IDS))
    with raises_zoo_error("got only inputs_embeds"):
        model(inputs_embeds=embeddings)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "requires input_ids or inputs_embeds"),
        ({"ids": IDS, "input_ids": IDS}, "both ids and input_ids"),
        ({"input_ids": IDS[0]}, r"ids must be \[batch, time\]"),
        ({"inputs_embeds": torch.zeros(2, 4, 5)}, r"inputs_embeds must be \[batch, time, 32\]"),
        ({"input_ids": IDS, "attention_mask": MASK[:, :3]}, r"attention_mask must be \[batch, time\] = \[2, 4\]"),
        ({"input_ids": IDS, "source": IDS}, "has no encoder"),
    ],
)
def test_invalid_inputs_are_rejected(arguments, message):
    with raises_zoo_error(message):
        build_tiny_model()(**arguments)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        SEQ2SEQ | {"position": "relative"},
        LAYER_INPUTS | {"stack": "looped", "position": "rotary", "layers.1.position": "none"},
        {
            "attention": {"type": "configurable", "value_residual": True, "sinks": True},
            "layers.1.attention.source_layer": 0,
        },
        {"attention": "running_sum", "layers.1.attention": "convolution_mixer"},
    ],
    ids=["default", "encoder", "layer_inputs", "shared", "recurrent"],
)
def test_model_compiles_as_one_graph(overrides):
    model = build_custom_model(**overrides)
    arguments = {"input_ids": IDS, "attention_mask": MASK} | ({"source": IDS} if model.encoder else {})
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(**arguments), model(**arguments))


def test_fully_masked_row_gives_finite_logits():
    mask = torch.tensor([[0] * 4, [1] * 4])
    assert build_tiny_model()(IDS, mask).isfinite().all()
    assert build_tiny_model(**SEQ2SEQ)(IDS, mask, source=IDS, source_mask=mask).isfinite().all()


def test_input_longer_than_learned_positions_is_rejected_with_both_lengths():
    with raises_zoo_error("65.*64|64.*65"):
        build_tiny_model()(torch.ones(1, 65, dtype=torch.long))


def test_attention_dropout_can_be_disabled_in_training_mode():
    model = build_tiny_model(**{"attention.dropout": 0.5})
    expected = model(IDS)
    assert not torch.allclose(model.train()(IDS), expected)
    model.attention_dropout_enabled = False
    assert_close(model(IDS), expected)
