import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import zoo
from support import (
    ARITHMETIC_CORPUS,
    assert_close,
    assert_same_weights,
    build_tiny_model,
    compute_logits,
    get_shared_path,
    raises_zoo_error,
    run_python,
)
from zoo_plugins.compression.gptq import quantize_with_gptq

TOKEN_IDS = list(b"12 and 3 make")


@pytest.fixture
def quantized_model():
    return zoo.quantize(build_tiny_model(), data=ARITHMETIC_CORPUS, out="quantized")


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_quantized_model_is_small_and_stays_tied(method):
    model = build_tiny_model(emb_dim=64)
    quantized = zoo.quantize(model, method, data=ARITHMETIC_CORPUS, out="quantized")
    parameter_count = zoo.costs(model).parameters
    assert quantized.head.out.weight is quantized.embedding.weight
    assert zoo.costs(quantized).parameters == parameter_count
    assert Path("quantized/model.safetensors").stat().st_size < 0.36 * 4 * parameter_count
    assert_same_weights(model, build_tiny_model(emb_dim=64))


def test_new_process_computes_the_same_logits(quantized_model):
    code = f"import torch, zoo; print(zoo.load('quantized')(torch.tensor([{TOKEN_IDS}])).tolist())"
    actual = torch.tensor(json.loads(run_python("-c", code).stdout))
    assert_close(actual, compute_logits(quantized_model, TOKEN_IDS), atol=1e-3)


def test_quantizing_twice_is_rejected(quantized_model):
    with raises_zoo_error("already quantized"):
        zoo.quantize("quantized")


def test_quantized_model_accepts_a_swap(quantized_model):
    swapped = zoo.load("quantized", head="linear", vocab_size=300)
    assert_close(compute_logits(swapped, TOKEN_IDS)[..., :256], compute_logits(quantized_model, TOKEN_IDS), atol=0.03)


def test_quantized_model_exports_as_floats(quantized_model):
    exported = zoo.load(zoo.export(quantized_model, "exported"))
    assert_close(compute_logits(exported, TOKEN_IDS), compute_logits(quantized_model, TOKEN_IDS), atol=0.03)
    assert isinstance(quantized_model.embedding.weight, zoo.Packed)


def test_full_training_dequantizes_the_model(quantized_model):
    assert zoo.train("quantized", ARITHMETIC_CORPUS, steps=2).model.transforms == []


def test_int8_keeps_gpt2_predictions_despite_its_outliers(gpt2):
    text = get_shared_path("wikitext2-test.txt").read_text()[:20000]
    token_ids = gpt2.tokenizer.encode(text[-2000:])[:256]
    actual = compute_logits(zoo.quantize(gpt2, data=text), token_ids)[0].log_softmax(-1)
    expected = compute_logits(gpt2, token_ids)[0].log_softmax(-1)
    assert F.kl_div(actual, expected, reduction="batchmean", log_target=True) < 0.003


def test_gptq_has_a_lower_output_error_than_round_to_nearest():
    weight = torch.randn(40, 100)
    x = torch.randn(2000, 100) @ torch.randn(100, 100) * torch.rand(100)

    def compute_error(packed):
        return (x @ (packed.dequantize_rows() - weight).T).square().mean()

    assert compute_error(quantize_with_gptq(weight, x.T.cov(), 4)) < 0.6 * compute_error(zoo.Packed.nearest(weight, 4))


def test_four_bit_head_leaves_the_embedding_at_eight_bits():
    quantized = zoo.quantize(build_tiny_model(), "int4", data=ARITHMETIC_CORPUS, head_bits=4, out="quantized")
    assert (quantized.head.out.weight.bits, quantized.embedding.weight.bits) == (4, 8)
    assert_same_weights("quantized", quantized)


def test_experts_are_quantized_and_their_router_is_not():
    quantized = zoo.quantize(build_tiny_model(feedforward="experts"), data=ARITHMETIC_CORPUS)
    float_layers = [
        name for name, layer in quantized.linear_layers().items() if not isinstance(layer.weight, zoo.Packed)
    ]
    assert float_layers == ["decoder.0.feedforward.0.router", "decoder.1.feedforward.0.router"]


def test_third_party_two_bit_quantizer_saves_and_loads():
    class TwoBit(zoo.Quantizer):
        def quantize(self, model, batches):
            for address, layer in model.linear_layers().items():
                model.set_weight(f"{address}.weight", zoo.Packed.nearest(layer.weight, 2))
            return model

    quantized = zoo.quantize(build_tiny_model(), TwoBit, data=ARITHMETIC_CORPUS, out="quantized")
    assert_close(compute_logits(zoo.load("quantized"), TOKEN_IDS), compute_logits(quantized, TOKEN_IDS))


@pytest.mark.parametrize("method", ["int8", "int4"])
def test_int8_activations_are_saved_and_stay_close_to_int16_activations(method):
    model = build_tiny_model()
    token_ids = torch.arange(16)[None]
    precise = zoo.quantize(model, method, data=ARITHMETIC_CORPUS)
    rounded = zoo.quantize(model, method, data=ARITHMETIC_CORPUS, activation_bits=8, out="quantized")
    with torch.no_grad():
        assert torch.equal(zoo.load("quantized")(token_ids), rounded(token_ids))
        assert 0 < (rounded(token_ids) - precise(token_ids)).norm() < 0.05 * precise(token_ids).norm()
    assert rounded.head.out.weight.input_bits is None
