"""Expected values for the format 1 fixtures, which `tests/format1` copies into the working directory."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

TRAINING_OPTIONS = {"steps": 6, "batch_size": 4, "eval_every": 2, "lr": 0.01}


def read_expected(key):
    return json.loads(Path("expected.json").read_text())[key]


def assert_stored_logits(model, name, atol=1e-4):
    token_ids = torch.tensor([[1, 5, 2, 9, 3, 7]])
    encoder_inputs = {} if model.encoder is None else {"source": token_ids.flip(1)}
    with torch.no_grad():
        actual = model(token_ids, **encoder_inputs)[0]
    torch.testing.assert_close(actual, load_file("logits.safetensors")[name], atol=atol, rtol=0)
