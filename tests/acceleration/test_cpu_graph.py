"""A CPU graph computes for new values what torch computes."""

import pytest
import torch
import torch.nn.functional as F

from zoo.acceleration.cpu_graph import CPUGraph
from zoo.acceleration.python_call import graph_break
from zoo.acceleration.recorder import StaleGraphError, depends_on_values

FUNCTIONS = [
    lambda x, y: (x + y[:1]) * y[..., :1] - 2 / (y.abs() + 1),
    lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh") + F.silu(x * 40) + (1 - x.relu()),
    lambda x, y: x.tanh() + (x / 100).tanh() * 100 + (y * 50).sigmoid() + (-x).square().add(1).sqrt(),
    lambda x, y: F.layer_norm(x * 9 + 100, x.shape[-1:], y[0, 0], None) + F.rms_norm(y, y.shape[-1:], x[0, 0], 1e-5),
    lambda x, y: torch.cat([x, y], 1).sum(1) + torch.stack([x, y], -1).flatten(-2).mean(-1, keepdim=True).sum(1),
    lambda x, y: x.cos() * x.cos() + torch.add(x, y, alpha=3).mul_(y).softmax(-1) + (x > 0),
    lambda x, y: torch.zeros(x.shape).add_(x) + torch.zeros(x.shape).add_(y) + (x * 2).add_(1) + x * 2,
    lambda x, y: (
        x.transpose(0, 1).exp().sum(-1, keepdim=True).transpose(0, 1) / 100 + F.softplus(y) + (y * y).sum(-1)[..., None]
    ),
    lambda x, y: torch.addcmul(x, y, x[:1]).clamp(-1, 2) + y.clamp(min=0.5) + (x * 60).exp().clamp(max=1e37) / 1e37,
    lambda x, y: (x @ y.mT.contiguous() + x @ (y * 1).contiguous().mT + y[:, :1] @ x.mT) / x.shape[-1],
]
DATA_DEPENDENT_FUNCTIONS = [
    lambda x: x * x[0].item(),
    lambda x: x * x.tolist()[0],
    lambda x: x[x > 0],
    lambda x: x + 1 if x.sum() > 0 else x,
]


def capture_function(function, inputs, cache_tensors=None):
    graph = CPUGraph(inputs, cache_tensors or {})
    graph.begin_span()
    try:
        graph.output = function(*graph.inputs)
    finally:
        graph.end_span()
    graph.finish_capture()
    return graph


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("width", [1, 24, 4096])
def test_replay_on_new_values_matches_torch(function, width):
    graph = capture_function(function, [torch.randn(2, 3, width), torch.randn(2, width, 3).transpose(1, 2)])
    assert graph.recorder.is_capturable
    for _ in range(2):
        inputs = [torch.randn(2, 3, width) * 2 for _ in range(2)]
        torch.testing.assert_close(graph.replay_step(inputs, {}), function(*inputs), rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("function", [*DATA_DEPENDENT_FUNCTIONS, lambda x: x.add_(1)])
def test_function_that_reads_values_or_writes_its_input_is_not_capturable(function):
    assert not capture_function(function, [torch.randn(4)]).recorder.is_capturable


@pytest.mark.parametrize("function", DATA_DEPENDENT_FUNCTIONS)
def test_data_dependence_is_allowed_only_inside_a_graph_break(function):
    x = torch.randn(4)
    assert depends_on_values(lambda: function(x))
    assert not depends_on_values(lambda: graph_break(function)(x + 1) * 2)


@pytest.mark.parametrize("function", [torch.exp, F.softplus, lambda x: x.clamp(-1, 1), torch.relu, torch.sigmoid])
def test_kernel_handles_extreme_values_as_torch_does(function):
    x = torch.tensor([-torch.inf, -200, -85, -20, -1e-3, 0, 19, 85, 100, torch.inf, torch.nan])
    actual = capture_function(function, [x * 0]).replay_step([x], {})
    torch.testing.assert_close(actual, function(x), rtol=1e-5, atol=1e-30, equal_nan=True)


def test_graph_copies_whole_slots_in_a_kernel():
    def double_slots(slot_indices):
        result = cache["state"].index_select(0, slot_indices) * 2
        cache["state"].index_copy_(0, slot_indices, result)
        return result

    cache = {"state": torch.zeros(2, 3, 1024)}
    graph = capture_function(double_slots, [torch.tensor([0, 1])], cache)
    state = torch.randn(4, 3, 1024)
    expected = state * torch.tensor([1, 2, 1, 2])[:, None, None]
    assert torch.equal(graph.replay_step([torch.tensor([3, 1])], {"state": state}), expected[[3, 1]])
    assert torch.equal(state, expected)
    assert len(graph.steps) == 1


def test_write_to_a_deduplicated_result_aborts_the_capture():
    with pytest.raises(StaleGraphError):
        capture_function(lambda x: x * 2 + (x * 2).add_(1), [torch.randn(4)])


def test_graph_reads_and_writes_a_cache_with_extra_slots():
    def add_to_cache(slot_indices, x):
        result = cache["state"][:, :2].index_select(0, slot_indices) + x
        cache["state"].index_copy_(0, slot_indices, result.repeat(1, 2))
        return result

    cache = {"state": torch.zeros(1, 4)}
    graph = capture_function(add_to_cache, [torch.tensor([0]), torch.ones(1, 2)], cache)
    larger_cache = {"state": torch.arange(12.0).view(3, 4)}
    assert graph.replay_step([torch.tensor([2]), torch.ones(1, 2)], larger_cache).tolist() == [[9, 10]]
    assert larger_cache["state"][1:].tolist() == [[4, 5, 6, 7], [9, 10, 9, 10]]
    assert cache["state"].tolist() == [[1, 1, 1, 1]]
