"""The built-in parts pass the contract checks, and compute what their docstrings say."""

import math

import pytest
import torch

import zoo
from support import (
    ARITHMETIC_CORPUS,
    TINY,
    assert_close,
    build_tiny_model,
    compute_logits,
    get_losses,
    raises_zoo_error,
    require_hub,
)
from support.model_properties import assert_all_properties

IDS = [5, 9, 17, 3, 40, 8]
PER_LAYER = {"layer_inputs": {"type": "per_layer_embedding", "width": 8}, "block": {"type": "per_layer", "width": 8}}


@pytest.mark.parametrize("check", zoo.testing.checks("gpt-zoo"), ids=str)
def test_part_passes_its_contract_check(check):
    if check.part.startswith("tokenizer"):
        require_hub()
    check()


@pytest.mark.parametrize("layout", ["interleaved", "halves"])
def test_sinusoids_follow_the_paper(layout):
    position = build_tiny_model(position={"type": "sinusoidal", "layout": layout}).decoder.position
    table = position.embed(torch.zeros(1, 1, 32), torch.tensor([[50]]))[0, 0]
    sine, cosine = (table[6], table[7]) if layout == "interleaved" else (table[3], table[19])
    assert (sine, cosine) == pytest.approx((math.sin(50 / 1e4 ** (6 / 32)), math.cos(50 / 1e4 ** (6 / 32))), abs=1e-5)


def test_rotary_table_stays_float32_in_a_bfloat16_model():
    positions = torch.tensor([[3001]])
    x = torch.ones(1, 1, 1, 8)
    rotary = build_tiny_model(position="rotary").bfloat16().decoder.position
    assert_close(rotary.rotate(x.bfloat16(), x, positions)[0].float(), rotary.rotate(x, x, positions)[0], 0.01)


def test_sinusoid_table_stays_float32_in_a_bfloat16_model():
    positions = torch.tensor([[3001]])
    x = torch.ones(1, 1, 8)
    sinusoidal = build_tiny_model(position="sinusoidal").bfloat16().decoder.position
    assert_close(sinusoidal.embed(x.bfloat16(), positions).float(), sinusoidal.embed(x, positions), 0.01)


def test_gpt_2017_scales_its_embeddings():
    model = zoo.build("gpt-2017", n_layers=1, vocab_size=256)
    assert model.embedding(torch.arange(256)[None]).std().item() == pytest.approx(0.02 * 768**0.5, rel=0.05)


@pytest.mark.parametrize(("init", "up", "down"), [("gpt2", 0.02, 0.01), ("xavier", 0.0559, 0.0559)])
def test_init_gives_its_standard_deviations(init, up, down):
    tensors = zoo.build(**TINY | {"emb_dim": 128, "init": init}).tensors()
    names = ["decoder.0.feedforward.0.up.weight", "decoder.0.feedforward.0.down.weight", "embedding.weight"]
    assert [tensors[name].std().item() for name in names] == pytest.approx([up, down, 0.02], rel=0.03)
    assert not tensors["decoder.0.feedforward.0.up.bias"].any()


def test_experts_add_a_balancing_loss_only_in_training():
    model = build_tiny_model(feedforward="experts")
    ids = torch.randint(256, (2, 16))
    evaluation_losses, training_losses = [], []
    model(ids, losses=evaluation_losses)
    model.train()(ids, losses=training_losses)
    assert evaluation_losses == []
    assert len(training_losses) == 2
    assert all(0.02 <= loss < 0.04 for loss in training_losses)  # An even routing gives balance × top_k.


def test_zero_output_init_makes_a_block_the_identity():
    model = zoo.build(**TINY, init="zero_output", head="linear")
    x = torch.randn(1, len(IDS), 32)
    assert torch.equal(model.decoder.blocks[0](x, model.context(torch.tensor([IDS]))), x)
    assert not compute_logits(model, IDS).any()


@pytest.mark.parametrize("gate", ["channel", "head"])
def test_output_gate_of_zero_halves_the_heads(gate):
    gated = build_tiny_model(attention={"type": "output_gated", "gate": gate}, bias=False)
    plain = zoo.rebuild(gated, attention="multi_head")
    with torch.no_grad():
        for layer in range(2):
            gated.get_parts()[f"decoder.{layer}.attention.0"].gate.weight.zero_()
            plain.get_parts()[f"decoder.{layer}.attention.0"].out.weight.mul_(0.5)
    assert_close(compute_logits(gated, IDS), compute_logits(plain, IDS))


def record_values(model, monkeypatch):
    """Return the values that each layer passes to `ctx.attend`."""
    values = []
    attend = zoo.Context.attend

    def record_and_attend(ctx, owner, q, k, v, **options):
        values.append(v)
        return attend(ctx, owner, q, k, v, **options)

    monkeypatch.setattr(zoo.Context, "attend", record_and_attend)
    compute_logits(model, IDS)
    return values


def test_value_residual_of_weight_one_reuses_the_first_values(monkeypatch):
    model = build_tiny_model(attention="value_mix")
    model.get_parts()["decoder.1.attention.0"].residual_weight.data.fill_(1.0)
    first_values, second_values = record_values(model, monkeypatch)
    assert_close(second_values, first_values)


def test_value_embedding_adds_the_rows_of_the_token_ids(monkeypatch):
    model = build_tiny_model(attention={"type": "value_mix", "residual": False, "embedding": True}, bias=False)
    attention = model.get_parts()["decoder.0.attention.0"]
    attention.qkv.weight.data.zero_()
    values = record_values(model, monkeypatch)[0].transpose(1, 2).flatten(2)
    assert_close(values[0], attention.embedding_weight * attention.value_embedding.weight[IDS])


def test_shared_kv_keeps_the_pretrained_queries():
    model = build_tiny_model()
    shared = zoo.rebuild(model, attention="shared_kv")
    address = "decoder.1.attention.0.qkv.weight"
    assert shared.load_report.initialized == []
    assert torch.equal(shared.tensors()[address], model.tensors()[address][:32])


def test_sigmoid_experts_select_with_the_bias_and_weight_without_it():
    options = {"type": "sigmoid_experts", "n_experts": 6, "n_groups": 3, "top_groups": 1, "multiplier": 2.0}
    experts = build_tiny_model(feedforward=options).get_parts()["decoder.0.feedforward.0"]
    experts.selection_bias[4:] = 0.3
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.6, 0.3, 0.5]])
    _, weights, expert_indices = experts.route_tokens(scores.logit())
    assert expert_indices.tolist() == [[5, 4]]
    assert_close(weights, torch.tensor([[1.25, 0.75]]))


def test_longrope_uses_the_lengths_of_packed_documents():
    model = build_tiny_model(position={"type": "longrope", "trained_length": 3, "long_factors": [2.0, 3.0, 4.0, 5.0]})
    logits = compute_logits(model, IDS, documents=torch.tensor([[0, 0, 1, 1, 1, 1]]))
    assert_close(logits, torch.cat([compute_logits(model, IDS[:2]), compute_logits(model, IDS[2:])], dim=1))


@pytest.mark.parametrize(
    "position",
    [
        {"type": "longrope", "trained_length": 9, "long_factors": [2.0, 3.0, 4.0, 5.0]},
        {"type": "rotary_dynamic", "trained_length": 9, "factor": 4.0},
    ],
)
def test_generation_past_the_trained_length_matches_the_uncached_model(position):
    model = build_tiny_model(position=position)
    ids = list(IDS)
    for _ in range(12):
        ids.append(compute_logits(model, ids)[0, -1].argmax().item())
    assert model.generate(IDS, max_new_tokens=12, ignore_end=True).token_ids == ids[len(IDS) :]


@pytest.mark.parametrize(
    "overrides",
    [
        {"attention": {"type": "value_mix", "embedding": True, "qk_norm": "after_rotation"}, "position": "rotary"},
        {"attention": {"type": "shared_kv", "window": 4, "qk_norm": True}, "position": "rotary_proportional"},
        {"attention": "sink", "block": "output_norm", "feedforward": {"type": "sigmoid_experts", "balance": 0.0}},
        PER_LAYER | {"attention": {"type": "value_norm", "keys_as_values": True}},
    ],
)
def test_combined_parts_have_the_model_properties(overrides):
    assert_all_properties(build_tiny_model(**overrides))


def test_per_layer_embeddings_follow_keep_layers():
    model = build_tiny_model(**PER_LAYER)
    kept = zoo.rebuild(model, keep_layers=[1])
    model.decoder.blocks[0].register_forward_hook(lambda block, inputs, output: inputs[0])
    assert_close(compute_logits(kept, IDS), compute_logits(model, IDS))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"block": PER_LAYER["block"]}, "requires layer_inputs"),
        ({"position": {"type": "longrope", "long_factors": [2.0]}}, "long_factors needs one value for each of 4"),
        ({"feedforward": {"type": "sigmoid_experts", "n_groups": 3}}, "not a multiple of n_groups 3"),
        ({"feedforward": {"type": "experts", "gate_shared_expert": True}}, "requires the option shared_expert"),
    ],
)
def test_inconsistent_options_are_rejected(overrides, message):
    with raises_zoo_error(message):
        compute_logits(build_tiny_model(**overrides), IDS)


def test_gpt_speedrun_learns(tmp_path):
    (tmp_path / "text.txt").write_text(ARITHMETIC_CORPUS)
    result = zoo.train(zoo.build("gpt-speedrun", n_layers=2, emb_dim=48), data=tmp_path / "text.txt", steps=20)
    assert get_losses(result)[-1] < 0.8 * math.log(256)
