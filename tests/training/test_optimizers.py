"""Which parameters each optimizer takes, and Muon's update."""

import torch
from torch import nn

import zoo
from support import assert_close, build_tiny_model
from zoo_plugins.training.optimizers import Muon


class TableLookup(zoo.FeedForward):
    """Has two embedding tables inside a block: a module and a bare parameter."""

    def __init__(self, vocab_size, emb_dim):
        super().__init__()
        self.table = nn.Embedding(50, emb_dim)
        self.bare_table = nn.Parameter(torch.zeros(vocab_size, emb_dim))
        self.projection = nn.Linear(emb_dim, vocab_size)


def list_group_addresses(model):
    """Return the addresses in AdamW's decayed group, in its other group, and in Muon's group."""
    adamw, muon = Muon(0.1, (0.9, 0.9), 0.5, model)(model.tensors())
    assert [group["weight_decay"] for group in adamw.param_groups] == [0.5, 0]
    addresses = {tensor: address for address, tensor in model.tensors().items()}
    return [{addresses[tensor] for tensor in group["params"]} for group in adamw.param_groups + muon.param_groups]


def test_weight_decay_skips_norms_and_biases_and_muon_takes_the_matrices_of_the_blocks():
    decayed, undecayed, orthogonalized = list_group_addresses(build_tiny_model())
    assert decayed == {"embedding.weight", "decoder.position.weight"}
    assert all("norm" in address or address.endswith("bias") for address in undecayed)
    assert len(orthogonalized) == 8


def test_muon_takes_no_embedding_table():
    decayed, _, orthogonalized = list_group_addresses(build_tiny_model(feedforward=TableLookup, n_layers=1))
    assert {"decoder.0.feedforward.0.table.weight", "decoder.0.feedforward.0.bare_table"} <= decayed
    assert "decoder.0.feedforward.0.projection.weight" in orthogonalized


def test_muon_matches_the_muon_of_torch():
    shapes = [(24, 16), (24, 16), (16, 24)]
    actual = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    expected = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    _, optimizer = Muon(0.1, (0.9, 0.9), 0.1)({f"decoder.{index}.weight": actual[index] for index in range(3)})
    reference_optimizer = torch.optim.Muon(expected, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for parameter, reference_parameter in zip(actual, expected, strict=True):
            parameter.grad = reference_parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        reference_optimizer.step()
    assert_close(actual, expected, 0.01)
