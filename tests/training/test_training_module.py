"""Freezing, dropout, activation checkpointing and compilation, and the state in which a run leaves the model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from support import ARITHMETIC_CORPUS, assert_same_weights, build_tiny_model, get_losses
from support.cross_layer_parts import ConfigurableAttention
from zoo.model.attention import AttentionOptions
from zoo.training.flex_attention import build_block_mask, compute_flex_attention
from zoo.training.forward_patches import pad_output_features

OPTIONS = {"steps": 3, "batch_size": 4, "block_size": 32, "eval_every": 3, "eval_tokens": 64, "lr": 0.01}
CROSS_LAYER_VARIANTS = {
    "plain": {"drop_rate": 0.2},
    "unet": {"stack": "unet", "n_layers": 4},
    "looped value residual": {"stack": "looped", "attention": {"type": ConfigurableAttention, "value_residual": True}},
    "shared kv": {"attention": ConfigurableAttention, "n_layers": 3, "layers.2.attention.source_layer": 0},
}


def test_frozen_weights_do_not_change():
    start_tensors = build_tiny_model().tensors()
    model = zoo.train(build_tiny_model(), ARITHMETIC_CORPUS, freeze=["embedding", "decoder.0.*"], **OPTIONS).model
    changed = {address for address, tensor in model.tensors().items() if not tensor.equal(start_tensors[address])}
    assert changed == {address for address in start_tensors if not address.startswith(("embedding", "decoder.0"))}


def test_run_restores_the_modes_flags_and_methods_of_the_model():
    model = build_tiny_model(attention=ConfigurableAttention)
    forwards = [vars(module).get("forward") for module in model.modules()]
    zoo.train(model, ARITHMETIC_CORPUS, freeze=["embedding"], checkpoint_activations=True, dropout=False, **OPTIONS)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert [vars(module).get("forward") for module in model.modules()] == forwards
    assert not any(module.training for module in model.modules())
    assert model.attention_dropout_enabled


class RegularizedAttention(zoo.Attention):
    """Uses every form of dropout, and adds a loss only in training mode."""

    def __init__(self, n_heads, drop_rate):
        super().__init__()
        self.n_heads = n_heads
        self.drop_rate = drop_rate
        self.dropout = nn.Dropout(drop_rate)

    def forward(self, x, ctx):
        if self.training:
            ctx.add_loss(x.new_tensor(10.0))
        heads = x.unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        heads = ctx.attend(self, heads, heads, heads, dropout=self.drop_rate)
        heads = F.scaled_dot_product_attention(heads, heads, heads, ctx.mask, self.drop_rate * self.training)
        return F.dropout(self.dropout(heads.transpose(1, 2).flatten(2)), self.drop_rate, self.training)


@pytest.mark.parametrize("attention", ["multi_head", RegularizedAttention])
def test_dropout_false_equals_a_drop_rate_of_zero(attention):
    expected = zoo.train(build_tiny_model(attention=attention), ARITHMETIC_CORPUS, **OPTIONS)
    model = build_tiny_model(attention=attention, drop_rate=0.5)
    actual = zoo.train(model, ARITHMETIC_CORPUS, dropout=False, checkpoint_activations=True, **OPTIONS)
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=1e-5)
    assert (get_losses(actual)[0] > 20) == (attention is RegularizedAttention)


@pytest.mark.parametrize("name", CROSS_LAYER_VARIANTS)
def test_activation_checkpointing_matches_plain_training(name):
    expected = zoo.train(build_tiny_model(**CROSS_LAYER_VARIANTS[name]), ARITHMETIC_CORPUS, **OPTIONS)
    model = build_tiny_model(**CROSS_LAYER_VARIANTS[name])
    zoo.train(model, ARITHMETIC_CORPUS, checkpoint_activations=True, **OPTIONS)
    assert_same_weights(model, expected.model, 1e-5)


def test_activation_checkpointing_keeps_fewer_activations():
    def count_saved_elements(**options):
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        model = build_tiny_model(n_layers=8)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            zoo.train(model, ARITHMETIC_CORPUS, **OPTIONS | options)
        return sum(sizes)

    assert count_saved_elements(checkpoint_activations=True) < count_saved_elements() / 3


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Makes `torch.compile` trace without generating code, and collects the graphs."""
    graphs = []
    compile_function = torch.compile

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, backend=record_graph))
    yield graphs
    torch.compiler.reset()


def test_compile_traces_the_model_and_the_loss_as_one_graph(compiled_graphs):
    overrides = CROSS_LAYER_VARIANTS["looped value residual"]
    expected = zoo.train(build_tiny_model(**overrides), ARITHMETIC_CORPUS, **OPTIONS)
    actual = zoo.train(build_tiny_model(**overrides), ARITHMETIC_CORPUS, compile=True, **OPTIONS)
    [graph] = compiled_graphs
    assert "embedding" in graph.code
    assert "cross_entropy" in graph.code
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=1e-4)


def test_compile_with_activation_checkpointing_matches_plain_training(compiled_graphs):
    overrides = CROSS_LAYER_VARIANTS["shared kv"]
    expected = zoo.train(build_tiny_model(**overrides), ARITHMETIC_CORPUS, **OPTIONS)
    model = build_tiny_model(**overrides)
    actual = zoo.train(model, ARITHMETIC_CORPUS, compile=True, checkpoint_activations=True, **OPTIONS)
    assert compiled_graphs
    assert get_losses(actual) == pytest.approx(get_losses(expected), abs=1e-4)


def test_padded_head_has_the_outputs_and_gradients_of_the_plain_head():
    layer = nn.Linear(8, 67)
    x = torch.randn(3, 8, requires_grad=True)
    outputs = [pad_output_features(layer)(x), layer(x)]
    gradients = [torch.autograd.grad(output.square().sum(), [x, *layer.parameters()]) for output in outputs]
    assert outputs[0].stride(0) == 128
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("causal", [False, True])
def test_block_mask_equals_the_dense_mask(causal, window):
    documents = (torch.rand(2, 128) < 0.03).cumsum(1)
    ctx = build_tiny_model().context(torch.zeros_like(documents), documents=documents, causal=causal)
    rows, queries, keys = torch.meshgrid(torch.arange(2), torch.arange(128), torch.arange(128), indexing="ij")
    expected = ctx.mask[:, 0] if window is None else ctx.mask[:, 0] & ((queries - keys).abs() < window)
    assert build_block_mask(ctx, window).mask_mod(rows, 0, queries, keys).equal(expected)


def test_compiled_flex_attention_matches_masked_attention():
    attention = {"type": ConfigurableAttention, "window": 24, "softcap": 2.0}
    model = build_tiny_model(attention=attention, context_length=128, n_heads=2, n_layers=1)
    ids = torch.randint(256, (2, 128))
    documents = (torch.rand(2, 128) < 0.03).cumsum(1)
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph.code)
        return graph.forward

    with torch.no_grad():  # On a CPU, FlexAttention has no backward pass.
        expected = model(ids, documents=documents)
        model.attention_backend = compute_flex_attention
        actual = torch.compile(model, backend=record_graph, fullgraph=True)(ids, documents=documents)
    assert "flex_attention" in graphs[0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_flex_attention_declines_outside_compilation():
    ctx = build_tiny_model().context(torch.zeros(1, 128, dtype=torch.long))
    heads = torch.randn(1, 2, 128, 16)
    assert compute_flex_attention(ctx, heads, heads, heads, AttentionOptions(scale=1.0, window=4)) is None
