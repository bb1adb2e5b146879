"""Swapping parts and sizes under pretrained weights."""

import pytest
import torch
from torch import nn

import zoo
from support import DESIGN_PLUGIN, assert_close, build_tiny_model, compute_logits, raises_zoo_error
from support.model_properties import build_custom_model
from zoo.checkpoint.load_plan import LoadReport, WeightLoadPlan

IDS = [1, 2, 3, 4]
DEPENDS_ON_LAYER_INDEX = {
    "n_layers": 4,
    "layer_inputs": "token_gates",
    "feedforward": "token_gated",
    "attention": "configurable",
    "position": "rotary",
    "layers.3": {"attention": {"source_layer": 2}, "position": "none"},
}


@pytest.fixture
def saved_model():
    model = build_tiny_model(n_layers=3)
    model.save("saved")
    return model


def test_third_party_block_loads_all_gpt2_weights(gpt2):
    model = zoo.load("gpt2", block="scaled", plugins=[DESIGN_PLUGIN])
    assert model.load_report.list_warnings() == []
    assert_close(compute_logits(model), compute_logits(gpt2))


def test_third_party_attention_initializes_only_its_new_tensors(saved_model):
    report = zoo.load("saved", attention="gated", plugins=[DESIGN_PLUGIN]).load_report
    expected = [f"decoder.{layer}.attention.0.gate.{name}" for layer in range(3) for name in ("weight", "bias")]
    assert report.initialized == expected
    assert report.dropped == []


def test_dropped_biases_are_reported(saved_model, caplog):
    report = zoo.load("saved", qkv_bias=False).load_report
    assert report.dropped == [f"decoder.{layer}.attention.0.qkv.bias" for layer in range(3)]
    assert "dropped from the checkpoint: decoder.*.attention.0.qkv.bias (×3)" in caplog.text


def test_skipped_tensors_are_reported_by_prefix():
    report = LoadReport(skipped=["model.visual.a", "model.visual.b.c", "mtp.fc.weight"])
    assert report.list_warnings() == ["skipped, as not part of the text model: model.visual (×2), mtp.fc"]


def test_untied_head_starts_as_a_copy_of_the_embedding(saved_model):
    model = zoo.load("saved", head="linear")
    assert torch.equal(compute_logits(model, IDS), compute_logits(saved_model, IDS))
    assert model.head.out.weight.data_ptr() != model.embedding.weight.data_ptr()


@pytest.mark.parametrize(("vocab_size", "context_length"), [(100, 16), (300, 100)])
def test_resized_vocabulary_and_context_keep_the_common_rows(saved_model, vocab_size, context_length):
    model = zoo.load("saved", vocab_size=vocab_size, context_length=context_length)
    assert_close(compute_logits(model, IDS)[..., :100], compute_logits(saved_model, IDS)[..., :100])
    assert len(model.load_report.notes) == 2


@pytest.mark.parametrize("head", ["tied", {"type": "linear", "bias": True}])
def test_added_token_gets_the_mean_logit(head):
    build_tiny_model(head=head).save("saved")
    logits = compute_logits(zoo.load("saved", vocab_size=258), IDS)
    assert_close(logits[..., 256:], logits[..., :256].mean(-1, keepdim=True).expand(-1, -1, 2))


def test_padded_distilgpt2_vocabulary_keeps_its_predictions(pretrained):
    expected = compute_logits(pretrained("distilgpt2")).log_softmax(-1)
    actual = compute_logits(zoo.load("distilgpt2", vocab_size=50304)).log_softmax(-1)
    assert_close(actual[..., :50257], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "note"), [({"n_heads": 2}, "trained with 4"), ({"tokenizer": "ids"}, "tokenizer")]
)
def test_change_that_keeps_shapes_but_not_meaning_is_reported(saved_model, overrides, note):
    assert note in str(zoo.load("saved", **overrides).load_report)


def test_keep_layers_loads_the_weights_of_those_layers(saved_model):
    model = zoo.load("saved", keep_layers=[2, 0])
    suffix = "attention.0.qkv.weight"
    assert torch.equal(model.tensors()[f"decoder.0.{suffix}"], saved_model.tensors()[f"decoder.2.{suffix}"])
    assert all(address.startswith("decoder.1.") for address in model.load_report.dropped)


def test_kept_blocks_compute_what_they_did_after_saving_and_a_second_cut():
    original = build_custom_model(**DEPENDS_ON_LAYER_INDEX)
    original.save("saved")
    first_cut = zoo.load("saved", registry=original.registry, keep_layers=[0, 2, 3])
    first_cut.save("first-cut")
    reloaded = zoo.load("first-cut", registry=original.registry)
    second_cut = zoo.rebuild(reloaded, keep_layers=[1, 2])

    del original.decoder.blocks[1]
    assert torch.equal(compute_logits(first_cut, IDS), compute_logits(original, IDS))
    assert torch.equal(compute_logits(reloaded, IDS), compute_logits(original, IDS))
    del original.decoder.blocks[0]
    assert torch.equal(compute_logits(second_cut, IDS), compute_logits(original, IDS))


def test_adopt_converts_the_tensors_of_the_replaced_part():
    original = build_tiny_model(norm={"type": "rmsnorm", "eps": 1e-6})
    original.save("saved")
    model = zoo.load("saved", norm="rmsnorm_offset")
    assert model.load_report.list_warnings() == []
    assert_close(compute_logits(model, IDS), compute_logits(original, IDS))


def test_plan_loads_only_its_scope_and_can_adopt_weights(saved_model):
    model = zoo.build("saved", seed=1)
    source_tensors = saved_model.tensors()
    plan = WeightLoadPlan(model, saved_model, {address: tensor.detach for address, tensor in source_tensors.items()})
    plan.run(torch.float32, scope=lambda address: address != "embedding.weight")
    assert not torch.equal(model.embedding.weight, saved_model.embedding.weight)
    plan.run(torch.float32, adopt_weight=lambda _, source: nn.Parameter(source))
    assert model.head.out.weight.data_ptr() == saved_model.embedding.weight.data_ptr()
    torch.testing.assert_close(model.tensors(), source_tensors)


def test_rebuild_rejects_an_unknown_tensor_address(saved_model):
    with raises_zoo_error('has no tensor "embedding.weights". Did you mean "embedding.weight"'):
        zoo.rebuild(saved_model, {"embedding.weights": torch.zeros(256, 32)})


def test_loading_a_variant_without_weights_warns(caplog):
    zoo.load("gpt-tiny")
    assert "runs on random ones" in caplog.text
