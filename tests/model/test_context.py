"""The context's services to third-party parts."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import zoo
from support import assert_close, build_tiny_model, compute_logits, raises_zoo_error
from support.model_properties import assert_all_properties, build_custom_model, compute_gradients

CONFIGURABLE = {"attention": "configurable", "position": "rotary", "n_layers": 3}
VARIANTS = {
    "softcap": CONFIGURABLE | {"attention.softcap": 0.5},
    "sinks": CONFIGURABLE | {"attention.sinks": True, "attention.window": 4},
    "value_dim": CONFIGURABLE | {"attention.value_dim": 4},
    "kv_layer": CONFIGURABLE | {"layers.1:.attention.source_layer": 0, "layers.2.attention.window": 3},
    "looped_kv_layer": CONFIGURABLE | {"layers.2.attention.source_layer": 1, "stack": "looped"},
    "shared_tensor": CONFIGURABLE | {"attention.value_residual": True, "stack": "looped"},
    "convolution": {"attention": "convolution_mixer", "block": "double_mixing"},
    "pointwise_convolution": {"attention": {"type": "convolution_mixer", "kernel_size": 1}},
    "state_in_a_part_called_twice": {"attention": "running_sum", "block": "double_mixing"},
    "looped_state": {"attention": "running_sum", "stack": "looped"},
    "layer_inputs": {"layer_inputs": "token_gates", "feedforward": "token_gated", "stack": "unet"},
    "layer_positions": {
        "position": "relative",
        "n_layers": 4,
        "layers.1.position": "rotary",
        "layers.2.position": "alibi",
    },
}


class Owner(zoo.Attention):
    """Stands in for the calling part."""


def create_context(time, batch=1):
    return zoo.Context(torch.arange(time).expand(batch, -1))


@pytest.mark.parametrize("name", VARIANTS)
def test_feature_holds_under_cache_padding_packing_checkpointing_and_saving(name):
    assert_all_properties(build_custom_model(**VARIANTS[name]))


def test_softcap_and_sinks_match_their_definitions():
    q = torch.randn(2, 4, 5, 8)
    k, v = torch.randn(2, 2, 2, 5, 8)
    sinks = torch.randn(4)
    scores = 1.5 * torch.tanh(q @ k.repeat_interleave(2, dim=1).mT * 0.7 / 1.5)
    exponentials = scores.exp().tril()
    weights = exponentials / (exponentials.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    actual = create_context(5, batch=2).attend(Owner(), q, k, v, scale=0.7, softcap=1.5, sinks=sinks)
    assert_close(actual, weights @ v.repeat_interleave(2, dim=1), atol=1e-5)


def test_value_dim_uses_the_first_channels_of_the_keys():
    q, k = torch.randn(2, 1, 2, 5, 8)
    expected = F.scaled_dot_product_attention(q, k, k[..., :3], is_causal=True)
    assert_close(create_context(5).attend(Owner(), q, k, None, value_dim=3), expected)


def test_rotate_false_skips_the_position_part():
    ctx = build_tiny_model(position="rotary").context(torch.zeros(1, 5, dtype=torch.long))
    q, k, v = torch.randn(3, 1, 4, 5, 8)
    rotated_q, rotated_k = ctx.position.rotate(q, k, ctx.positions)
    assert not torch.allclose(rotated_q, q)
    assert_close(ctx.attend(Owner(), rotated_q, rotated_k, v, rotate=False), ctx.attend(Owner(), q, k, v))


def test_attention_dropout_drops_single_weights_and_rescales_the_others():
    q = k = torch.zeros(1, 1, 64, 4)
    ctx = zoo.Context(torch.arange(64)[None], causal=False)
    weights = ctx.attend(Owner(), q, k, torch.eye(64)[None, None], dropout=0.25)[0, 0]
    is_dropped = weights == 0
    assert not is_dropped.all(dim=0).any()
    assert is_dropped.float().mean() == pytest.approx(0.25, abs=0.03)
    assert weights.max() == pytest.approx(1 / 64 / 0.75)


def test_causal_conv1d_matches_conv1d():
    x = torch.randn(2, 6, 5)
    weight = torch.randn(5, 4)
    bias = torch.randn(5)
    expected = F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=5).mT
    assert_close(create_context(6, batch=2).causal_conv1d(Owner(), x, weight, bias), expected)


def test_causal_conv1d_skips_padding_inside_a_row():
    model = build_custom_model(attention="convolution_mixer")
    logits = compute_logits(model, [1, 2, 9, 3], attention_mask=torch.tensor([[1, 1, 0, 1]]))
    assert_close(logits[0, -1], compute_logits(model, [1, 2, 3])[0, -1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"k": None, "v": None}, "requires k, or kv_layer"),
        ({"v": None}, "exactly one of v and value_dim"),
        ({"value_dim": 2}, "exactly one of v and value_dim"),
        ({"v": None, "value_dim": 9}, "between 1 and k's width 8, got 9"),
        ({"kv_layer": 0}, "requires k, v and value_dim to be None"),
        ({"sinks": torch.zeros(3)}, r"sinks of shape \[heads\] = \[2\]"),
    ],
)
def test_conflicting_attend_arguments_are_rejected(arguments, message):
    tensors = dict.fromkeys("qkv", torch.zeros(1, 2, 3, 8))
    with raises_zoo_error(message):
        create_context(3).attend(Owner(), **tensors | arguments)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layers.1.attention.source_layer": 2}, "layer 1 reads kv_layer=2, but no such layer"),
        ({"layers.1.attention.source_layer": 1, "keep_layers": [0, 2]}, "include it in keep_layers"),
        ({"layers.1.attention.source_layer": 0, "layers.0.attention.window": 4}, "keeps only window=4"),
    ],
)
def test_unusable_kv_layer_is_rejected(overrides, message):
    with raises_zoo_error(message):
        compute_logits(build_custom_model(**CONFIGURABLE | overrides), [1, 2])


def test_assigning_an_unknown_attribute_is_rejected():
    with raises_zoo_error(r'ctx.set_shared\("first_values", tensor\)'):
        create_context(3).first_values = torch.zeros(1)


def test_shared_tensors_survive_checkpointing_by_a_stack():
    class CheckpointingStack(zoo.Stack):
        def forward(self, x, ctx, blocks):
            for block in blocks:
                x = checkpoint(block, x, ctx, use_reentrant=False)
            return x

    variant = CONFIGURABLE | {"attention.value_residual": True}
    actual = compute_gradients(build_custom_model(**variant, stack=CheckpointingStack))
    torch.testing.assert_close(actual, compute_gradients(build_custom_model(**variant)))


def test_every_invocation_of_a_recurrent_part_starts_from_a_separate_state():
    model = build_custom_model(attention="running_sum", block="double_mixing", n_layers=1)
    block = model.decoder.blocks[0]
    ids = torch.tensor([[1, 2, 3]])
    x = model.embedding(ids)
    expected = x
    for _ in range(2):
        expected = expected + block.attention(block.norm(expected), model.context(ids))
    assert_close(block(x, model.context(ids)), expected)
