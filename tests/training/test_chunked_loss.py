"""`zoo.sum_over_logits` has the value and the gradients of the same loss on all logits at once."""

import pytest
import torch
import torch.nn.functional as F

import zoo
from support import build_tiny_model
from zoo.model.chunked_loss import _sum_with_recomputation

TOKEN_COUNT = 150


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("zoo.model.chunked_loss.LOGITS", 1)
    monkeypatch.setattr("zoo.model.chunked_loss.COMPILED_CHUNK_LOGITS", 1)


# Each returns the temperature of every token, `[tokens, 1]`.
CLOSURES = {
    "constant": lambda parameter, hidden, model: torch.ones(TOKEN_COUNT, 1),
    "parameter": lambda parameter, hidden, model: parameter,
    "function of a parameter": lambda parameter, hidden, model: parameter.exp(),
    "function of the head": lambda parameter, hidden, model: model.head.out.weight[:TOKEN_COUNT, :1].exp(),
    "function of the hidden states": lambda parameter, hidden, model: hidden[:, :1].sigmoid() + parameter,
}


@pytest.mark.parametrize("sum_chunks", [zoo.sum_over_logits, _sum_with_recomputation])
@pytest.mark.parametrize("name", CLOSURES)
def test_gradients_reach_tensors_that_reduce_closes_over(name, sum_chunks):
    model = build_tiny_model()
    ids = torch.randint(256, (3, 50))
    parameter = torch.nn.Parameter(torch.rand(TOKEN_COUNT, 1) + 0.5)

    def compute_loss_and_gradients(sum_function):
        hidden = model.compute_hidden_states(ids).flatten(0, 1)
        temperatures = CLOSURES[name](parameter, hidden, model)

        def reduce_logits(logits, rows):
            return F.cross_entropy(logits / temperatures[rows], ids.flatten()[rows], reduction="sum")

        loss = sum_function(model, hidden, reduce_logits) / TOKEN_COUNT
        return loss, torch.autograd.grad(loss, [parameter, *model.parameters()], materialize_grads=True)

    expected = compute_loss_and_gradients(lambda model, hidden, reduce: reduce(model.head(hidden), slice(None)))
    torch.testing.assert_close(compute_loss_and_gradients(sum_chunks), expected, atol=1e-5, rtol=1e-4)


def test_logits_are_released_between_chunks():
    model = build_tiny_model()
    temperature = torch.nn.Parameter(torch.ones(()))
    hidden = model.compute_hidden_states(torch.randint(256, (3, 50))).flatten(0, 1)
    storages = []

    def reduce_logits(logits, rows):
        assert all(storage.expired() for storage in storages)
        storages.append(torch.multiprocessing.reductions.StorageWeakRef(logits.untyped_storage()))
        return (logits / temperature).logsumexp(-1).sum()

    zoo.sum_over_logits(model, hidden, reduce_logits).backward()
    assert len(storages) == 3
    assert temperature.grad != 0


def test_no_tokens_give_a_zero_loss_that_can_be_backpropagated():
    model = build_tiny_model()
    hidden = model.compute_hidden_states(torch.tensor([[1, 2]]))[0, :0]
    loss = zoo.sum_over_logits(model, hidden, lambda logits, rows: logits.sum())
    loss.backward()
    assert loss == 0
