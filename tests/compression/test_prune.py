import pytest
import torch
import torch.nn.functional as F

import zoo
from support import ARITHMETIC_CORPUS, SEQ2SEQ, assert_close, build_tiny_model, compute_logits, raises_zoo_error
from zoo_plugins.compression.input_statistics import InputStatistics

TOKEN_IDS = list(b"12 and 3 make")


def get_zero_mask(model):
    return torch.cat([layer.weight.flatten() == 0 for layer in model.linear_layers().values()])


@pytest.mark.parametrize("training_options", [{}, {"lora": True}, {"optimizer": "muon"}])
def test_zeros_survive_later_training(training_options, caplog):
    pruned = zoo.prune(build_tiny_model(), out="pruned")
    assert get_zero_mask(pruned).float().mean() == pytest.approx(0.2, abs=1e-3)
    assert "neither smaller nor faster" in caplog.text
    zoo.train("pruned", ARITHMETIC_CORPUS, "run", steps=3, **training_options)
    trained = zoo.load("run")
    assert torch.equal(get_zero_mask(trained), get_zero_mask(pruned))
    assert trained.transforms[:1] == pruned.transforms


def test_wanda_can_keep_two_of_four():
    pruned = zoo.prune(build_tiny_model(), "wanda", data=ARITHMETIC_CORPUS, pattern="2:4")
    assert (get_zero_mask(pruned).view(-1, 4).sum(1) == 2).all()


def test_wanda_removes_the_weights_of_an_input_that_is_always_zero():
    model = build_tiny_model()
    for parameter in model.decoder.blocks[0].attention_norm.parameters():
        parameter.data[5] = 0
    pruned = zoo.prune(model, "wanda", data=ARITHMETIC_CORPUS)
    assert not pruned.decoder.blocks[0].attention.qkv.weight[:, 5].any()


def disable_half_of_the_units(model, method):
    for index, block in enumerate(model.decoder.blocks):
        if method == "heads":
            block.attention.out.weight.data.chunk(2, dim=1)[index % 2].zero_()
        elif method == "neurons":
            block.feedforward.down.weight.data.chunk(2, dim=1)[index % 2].zero_()
        elif index % 2:
            for parameter in (*block.attention.out.parameters(), *block.feedforward.down.parameters()):
                parameter.data.zero_()
    if method == "layers":  # Training makes the other layers useful.
        zoo.train(model, ARITHMETIC_CORPUS, steps=30, lr=0.01, freeze=["decoder.1", "decoder.3"])


@pytest.mark.parametrize("overrides", [{}, {"feedforward": "gated", "attention.n_kv_heads": 2, "position": "rotary"}])
@pytest.mark.parametrize("method", ["layers", "heads", "neurons"])
def test_structured_pruning_removes_the_disabled_units(method, overrides):
    model = build_tiny_model(n_layers=4, **overrides)
    disable_half_of_the_units(model, method)
    pruned = zoo.prune(model, method, 0.5, data=ARITHMETIC_CORPUS, out="pruned")
    assert zoo.costs(pruned).parameters < 0.9 * zoo.costs(model).parameters
    assert "layers" not in pruned.variant.to_table()
    assert_close(compute_logits(zoo.load("pruned"), TOKEN_IDS), compute_logits(model, TOKEN_IDS))


@pytest.mark.parametrize("has_bias", [True, False])
def test_refit_recovers_inputs_that_the_kept_ones_predict(has_bias):
    layer = torch.nn.Linear(8, 3, bias=has_bias)
    kept_inputs = torch.randn(4, 200, 4)
    x = torch.cat([kept_inputs, kept_inputs @ torch.randn(4, 4) + (3 if has_bias else 0)], -1)
    statistics = InputStatistics()
    statistics.add_batch(x, torch.ones_like(x))
    parameters = statistics.refit_layer(layer, torch.arange(4))
    assert (F.linear(kept_inputs, **parameters) - layer(x)).norm() < 0.05 * layer(x).norm()


def test_unequal_pruning_removes_the_amount_overall():
    pruned = zoo.prune(build_tiny_model(), "neurons", 0.5, data=ARITHMETIC_CORPUS, equal=False)
    assert sum(block.feedforward.hidden_dim for block in pruned.get_blocks()) == 128


def test_both_stacks_of_an_encoder_decoder_are_pruned():
    pairs = [{"source": str(number), "target": str(number**2)} for number in range(40)]
    pruned = zoo.prune(build_tiny_model(**SEQ2SEQ), "neurons", 0.5, data=pairs)
    assert [block.feedforward.hidden_dim for block in pruned.get_blocks()] == [64] * 4


def test_pruned_model_can_be_exported():
    pruned = zoo.prune(build_tiny_model(), "neurons", 0.5, data=ARITHMETIC_CORPUS)
    exported = zoo.load(zoo.export(pruned, "exported"))
    assert_close(compute_logits(exported, TOKEN_IDS), compute_logits(pruned, TOKEN_IDS))


@pytest.mark.parametrize(
    "overrides", [{"attention": "sink"}, {"attention.qk_norm": "projection"}, {"position": "alibi"}, SEQ2SEQ]
)
def test_heads_with_further_tensors_are_not_pruned(overrides):
    pairs = [{"source": str(number), "target": str(number**2)} for number in range(40)]
    with raises_zoo_error("heads"):
        zoo.prune(build_tiny_model(**overrides), "heads", 0.5, data=pairs)


@pytest.mark.parametrize(
    ("method", "amount", "message"),
    [("magnitude", 1.5, "below 1"), ("layers", 0.9, "every layer"), ("heads", 0.01, "no head")],
)
def test_impossible_amount_is_rejected(method, amount, message):
    with raises_zoo_error(message):
        zoo.prune(build_tiny_model(), method, amount, data=ARITHMETIC_CORPUS)
