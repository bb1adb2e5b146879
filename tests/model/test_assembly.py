"""Building a model from a variant."""

import copy
import pickle

import pytest
import torch
from torch import nn

import zoo
from support import TINY, assert_close, build_tiny_model, compute_logits, raises_zoo_error, run_python
from zoo.model.assembly import assemble_model
from zoo.model.initialization import initialize_weights

ROTARY = {"position": "rotary"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"block": "pre_ln_cross"}, "is cross-attention, which requires"),
        ({"encoder": {}}, "nothing reads the encoder"),
        ({"position": "rotary", "head_dim": 7}, "even number of channels"),
        ({"attention.n_kv_heads": 3}, "n_kv_heads"),
        ({"position": "alibi", "layers.0.n_heads": 2}, "n_heads must not vary"),
        (ROTARY | {"layers.1.position": "learned"}, 'layer 1: position "learned" changes the stack\'s input'),
        ({"layers.1.position": "none"}, 'cannot disable the stack\'s position "learned"'),
        ({"attention": "shared_kv", "keep_layers": [1]}, r"reads kv_layer=0, which is not among the layers \[1\]"),
        ({"attention": "shared_kv", "layers.0.attention.window": 4}, "keeps only window=4"),
        ({"stack": {"type": "looped", "prelude": 1, "coda": 1}}, r"requires prelude \+ coda < n_layers"),
        ({"emb_dim": 2**16, "n_layers": 40}, "parameters, which take .* GB"),
        ({"dtype": "float8"}, "dtype"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_invalid_combination_is_rejected_when_it_is_built(overrides, message):
    with raises_zoo_error(message):
        zoo.build(**TINY | overrides)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, True), ({"block": "post_ln"}, False), ({"block": "post_ln", "final_norm": True}, True)],
)
def test_final_norm_follows_the_block_unless_it_is_set(overrides, expected):
    assert ("decoder.final_norm" in build_tiny_model(**overrides).get_parts()) is expected


def test_layer_position_replaces_the_stacks_in_that_layer_only():
    model = build_tiny_model(
        **ROTARY, n_layers=3, layers={"1": {"position": "none"}, "2": {"position": {"base": 50.0}}}
    )
    positions = []
    for block in model.decoder.blocks:
        block.attention.register_forward_pre_hook(lambda _, args: positions.append(args[1].position.choice))
    compute_logits(model, [1, 2])
    assert [(config.name, config.options.get("base")) for config in positions] == [
        ("rotary", 10000.0),
        ("none", None),
        ("rotary", 50.0),
    ]


def test_tied_head_stays_tied_after_copying_loading_and_casting():
    model = build_tiny_model()
    model.save("saved")
    assigned = build_tiny_model()
    assigned.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True)
    derived_models = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        assigned,
        zoo.load("saved"),
        zoo.load("saved", vocab_size=300),
        build_tiny_model().to(torch.bfloat16),
        build_tiny_model().to("meta"),
    ]
    for derived_model in derived_models:
        assert derived_model.head.out.weight is derived_model.embedding.weight


def test_initial_values_depend_only_on_seed_and_address():
    rng_state = torch.get_rng_state()
    address = "decoder.1.attention.0.qkv.weight"
    weight = zoo.build(**TINY).tensors()[address]
    assert torch.equal(zoo.build(**TINY, feedforward="gated").tensors()[address], weight)
    assert not torch.equal(zoo.build(**TINY, seed=1).tensors()[address], weight)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_initializing_scope_by_scope_gives_the_same_weights():
    expected = zoo.build(**TINY)
    model, deferred_init = assemble_model(zoo.Model, expected.variant, expected.registry)
    first_layer_weight = model.tensors()["decoder.0.attention.0.qkv.weight"].detach().fill_(7)
    initialize_weights(model, deferred_init, 0, scope=lambda address: not address.startswith("decoder.0."))
    assert (first_layer_weight == 7).all()
    initialize_weights(model, deferred_init, 0, scope=lambda address: address.startswith("decoder.0."))
    torch.testing.assert_close(model.tensors(), expected.tensors())


def test_constructor_state_survives_and_init_weights_runs_last():
    class CustomFeedForward(zoo.FeedForward):
        def __init__(self, emb_dim, layer):
            super().__init__()
            self.register_buffer("offsets", torch.arange(emb_dim) + layer, persistent=False)
            self.zeroed = nn.Linear(emb_dim, emb_dim)
            self.convolution = nn.Conv1d(emb_dim, emb_dim, 1)

        def init_weights(self):
            nn.init.zeros_(self.zeroed.weight)

    build_tiny_model().save("saved")
    for model in (zoo.build(**TINY, feedforward=CustomFeedForward), zoo.load("saved", feedforward=CustomFeedForward)):
        part = model.decoder.blocks[1].feedforward
        assert part.offsets.tolist() == list(range(1, 33))
        assert not part.zeroed.weight.any()
        assert 0.05 < part.convolution.weight.std() < 0.2


def test_loading_and_generating_do_not_import_the_compiler():
    build_tiny_model().save("saved")
    code = "import sys, zoo; zoo.load('saved').generate('a'); print('torch._dynamo' in sys.modules)"
    assert run_python("-c", code).stdout == "False\n"


def test_original_transformer_matches_nn_transformer():
    model = zoo.build("transformer-2017", vocab_size=50, n_layers=2)
    reference = nn.Transformer(512, 8, 2, 2, 2048, layer_norm_eps=1e-6, batch_first=True).eval()
    reference.encoder.norm = None
    reference.decoder.norm = None
    for block, layer in zip(model.get_blocks(), [*reference.encoder.layers, *reference.decoder.layers], strict=True):
        layer.self_attn.in_proj_weight = block.attention.qkv.weight
        layer.self_attn.out_proj = block.attention.out
        layer.linear1 = block.feedforward.up
        layer.linear2 = block.feedforward.down
        if cross_attention := getattr(block, "cross_attention", None):
            layer.multihead_attn.in_proj_weight.data = torch.cat([cross_attention.q.weight, cross_attention.kv.weight])
            layer.multihead_attn.out_proj = cross_attention.out

    source, target = torch.randint(50, (2, 2, 6))
    source_mask = torch.tensor([[True] * 6, [True] * 4 + [False] * 2])
    inputs = [model.decoder.position.embed(model.embedding(ids), torch.arange(6)[None]) for ids in (source, target)]
    hidden_states = reference(
        *inputs,
        tgt_mask=nn.Transformer.generate_square_subsequent_mask(6),
        src_key_padding_mask=~source_mask,
        memory_key_padding_mask=~source_mask,
    )
    assert_close(model(target, source=source, source_mask=source_mask), model.head(hidden_states))
