"""`zoo check --model` tests parts that only work together."""

from pathlib import Path

import pytest

from support import run_cli

PLUGIN_SOURCE = """
import torch, zoo

class Writer(zoo.LayerInputs):
    def __init__(self, vocab_size, emb_dim):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, emb_dim)

    def forward(self, x, ctx):
        ctx.set_shared("extra", self.table({token_ids}))

class Reader(zoo.FeedForward):
    def forward(self, x, ctx):
        return x.tanh() * ctx.get_shared("extra")

@zoo.hookimpl
def zoo_register(registry):
    registry.add("layer_inputs", "writer", Writer)
    registry.add("feedforward", "reader", Reader)
"""
VARIANT_SOURCE = """
[variants.cooperating]
extends = "gpt-tiny"
emb_dim = 32
layer_inputs = "writer"
layers.3.feedforward = "reader"
"""


def check_variant(token_ids):
    Path("plugin.py").write_text(PLUGIN_SOURCE.format(token_ids=token_ids))
    Path("variants.toml").write_text(VARIANT_SOURCE)
    return run_cli("check", "plugin.py", "--registry", "variants.toml", "--model", "cooperating")


def test_cooperating_parts_pass_together():
    result = check_variant("ctx.input_ids")
    assert result.exit_code == 0, result.output
    assert 'ok    model "cooperating": gives the same from a cache' in result.stdout


def test_fault_that_needs_both_parts_prints_one_failure():
    result = check_variant("ctx.input_ids.roll(-1, 1)")
    assert result.exit_code == 1
    assert result.stdout.count("FAIL") == 1
    assert 'FAIL  model "cooperating": does not see the future' in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--model gpt2-large", "Make it smaller with overrides"),
        ("--model gpt-tiyn", "gpt-tiny"),
        ("--set emb_dim=32", "require `model`"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_check(arguments, expected_message):
    result = run_cli("check", *arguments.split())
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert not result.stdout
