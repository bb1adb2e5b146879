"""Checks of quantizers and pruners."""

import tempfile

import torch

from zoo.compression.prune import prune
from zoo.compression.quantize import quantize
from zoo.pretrained.loading import load
from zoo.testing.assertions import assert_close, assert_true
from zoo.testing.model_inputs import TRAINING_TEXT, sample_token_ids
from zoo.testing.part_under_test import PartUnderTest


@torch.no_grad()
def changes_a_copy_that_saves_and_loads(part: PartUnderTest) -> None:
    """The compressed model has different, finite logits, and the same ones after saving and loading."""
    model = part.build_host_model(n_layers=4)
    token_ids = sample_token_ids(2, 9)
    with tempfile.TemporaryDirectory() as directory:
        if part.kind == "quantizer":
            compressed_model = quantize(model, part.table, data=TRAINING_TEXT, out=directory)
        else:
            compressed_model = prune(model, part.table, data=TRAINING_TEXT, out=directory)
        loaded_logits = load(directory, registry=part.registry)(token_ids)
    logits = compressed_model(token_ids)
    assert_true(logits.isfinite().all(), "The logits of the compressed model are not finite.")
    assert_true(not torch.equal(logits, model(token_ids)), "The compressed model has the original model's logits.")
    assert_close(loaded_logits, logits, "The logits differ after saving and loading.")
