"""A CPU graph runs the experts that each token selects, and not those of the step that it recorded."""

import pytest
import torch
from torch import nn

import zoo
from support import ARITHMETIC_CORPUS, build_tiny_model
from support.decoding import SAMPLED, assert_matches_uncached_pass, list_step_graphs
from zoo.acceleration.python_call import PythonCall

EXPERTS = {"type": "experts", "n_experts": 6, "top_k": 2}


def build_expert_model(expert="gated"):
    model = build_tiny_model(emb_dim=64, feedforward=EXPERTS | {"expert": {"type": expert, "hidden_dim": 128}})
    with torch.no_grad():  # Large weights and biases make a wrong expert visible in the logits.
        for parameter in model.get_blocks()[0].feedforward.parameters():
            parameter.normal_(std=0.3)
    return model


def get_expert(model, index):
    return model.get_blocks()[0].feedforward.experts[index]


def count_python_calls(model):
    """Check the logits of a sampled text, and return the number of graph breaks in its decode step."""
    assert_matches_uncached_pass(model, ignore_end=True, **SAMPLED)
    return sum(isinstance(step, PythonCall) for step in list_step_graphs(model)[0].steps)


@pytest.mark.parametrize("expert", ["gated", "mlp"])
def test_equal_experts_stay_in_the_graph(expert):
    assert count_python_calls(build_expert_model(expert=expert)) == 0


def test_quantized_experts_stay_in_the_graph():
    assert count_python_calls(zoo.quantize(build_expert_model(), data=ARITHMETIC_CORPUS[:300])) == 0


def test_16_bit_experts_stay_in_the_graph():
    build_expert_model().bfloat16().save("experts")
    assert count_python_calls(zoo.load("experts", weight_dtype="auto")) == 0


def test_expert_with_another_activation_runs_in_python():
    model = build_expert_model()
    get_expert(model, 3).activation = nn.Tanh().eval()
    assert count_python_calls(model) == 1


def test_expert_with_another_attribute_runs_in_python():
    model = build_expert_model()
    for index in range(EXPERTS["n_experts"]):
        get_expert(model, index).activation = nn.GELU("tanh" if index else "none").eval()
    assert count_python_calls(model) == 1


def test_experts_with_an_operator_that_has_no_kernel_run_in_python():
    model = build_expert_model()
    for index in range(EXPERTS["n_experts"]):
        get_expert(model, index).activation = nn.PReLU(init=index / 3).eval()
    assert count_python_calls(model) == 1


def test_hook_on_one_expert_changes_only_its_output():
    model = build_expert_model()
    get_expert(model, 2).register_forward_hook(lambda module, inputs, output: -output)
    assert count_python_calls(model) == 1


def test_graph_follows_a_replaced_expert_weight():
    model = build_expert_model()
    count_python_calls(model)
    for index in range(EXPERTS["n_experts"]):
        weight = next(get_expert(model, index).parameters())
        weight.data = torch.randn_like(weight)
    assert count_python_calls(model) == 0
