"""Tiny configs for every built-in family, and checkpoints that transformers makes from them."""

import json
import tomllib

import torch
from safetensors.torch import load_file, save_file

import zoo
from support import ROOT, oracle

REGISTRY = zoo.Registry()
MODEL_TYPES = list(REGISTRY.list_plugin_entries("gpt-zoo")["family"])
TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def create_family(model_type):
    return REGISTRY.create_part("family", model_type)


def list_cases():
    """Return `(model_type, config values)` for each table in cases/*.toml, and for each family that has none."""
    cases = []
    for path in sorted((ROOT / "tests/plugins/families/cases").glob("*.toml")):
        for model_type, tables in tomllib.loads(path.read_text()).items():
            cases += [(model_type, _replace_nulls(table)) for table in tables]
    covered = {model_type for model_type, _ in cases}
    return cases + [(model_type, {}) for model_type in MODEL_TYPES if model_type not in covered]


def create_checkpoint(model_type, output_directory, **config_values):
    """Save a random model with the family's `example` and `config_values`, and return it as transformers opens it."""
    config = dict(create_family(model_type).example)
    if "text_config" in config:
        text_config = TOKEN_IDS | config["text_config"] | config_values.pop("text_config", {})
        config |= config_values | {"text_config": text_config}
    else:
        config = TOKEN_IDS | config | config_values
    oracle.create_random_model(model_type, output_directory, **config)
    return oracle.open_model(output_directory, attn_implementation="eager")


@torch.no_grad()
def compute_reference_logits(reference, ids, source=None):
    if reference.config.is_encoder_decoder:
        return reference(source, decoder_input_ids=ids, use_cache=False).logits
    return reference(ids, use_cache=False).logits


def edit_config(directory, **values):
    """Change config.json. A value of `...` removes its key."""
    config = json.loads((directory / "config.json").read_text()) | values
    (directory / "config.json").write_text(
        json.dumps({name: value for name, value in config.items() if value is not ...})
    )


def edit_tensors(directory, convert):
    """Replace the checkpoint's tensors with `convert(tensors)`."""
    tensors = convert(load_file(directory / "model.safetensors"))
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    (directory / "model.safetensors").unlink()  # An open model may still map the old file.
    save_file(copies, directory / "model.safetensors", {"format": "pt"})


def _replace_nulls(value):
    if isinstance(value, dict):
        return {name: _replace_nulls(member) for name, member in value.items()}
    return None if value == "null" else value
