"""Counts the causal-LM types of the installed transformers that load, and checks that none has wrong logits.

For each type that has a family, it builds a tiny random checkpoint in transformers and compares the logits. For each
other type, it checks that the config is rejected. `--fuzz N` also tries N random configs for each family.
"""

import argparse
import dataclasses
import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import zoo

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import oracle
from support.families import MODEL_TYPES, compute_reference_logits, create_checkpoint, edit_config, list_cases

TOLERANCE = 1e-3
CASES = dict(reversed(list_cases()))  # The first case of each family.
ROPE_CHOICES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    {"rope_type": "dynamic", "factor": 2.5},
    {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 10},
    {
        "rope_type": "llama3",
        "factor": 3.0,
        "original_max_position_embeddings": 10,
        "low_freq_factor": 0.5,
        "high_freq_factor": 2.0,
    },
]


def compare_logits(directory, reference):
    """Return "match", "rejected" or "WRONG" for a checkpoint, and for its export if it loads."""
    try:
        model = zoo.load(directory)
    except zoo.ZooError as error:
        return "rejected", str(error)
    ids = torch.randint(3, 60, (1, 14))
    expected = compute_reference_logits(reference, ids, ids)
    with torch.no_grad():
        logits = model(ids, source=ids) if model.encoder else model(ids)
    if not torch.allclose(logits, expected, rtol=TOLERANCE, atol=TOLERANCE):
        return "WRONG", f"the logits differ by {(logits - expected).abs().max():.3g}"
    try:
        exported = oracle.open_model(zoo.export(model, directory / "exported", "hf"), attn_implementation="eager")
    except zoo.ZooError as error:
        return "match, not exported", str(error)
    if not torch.allclose(compute_reference_logits(exported, ids, ids), expected, rtol=TOLERANCE, atol=TOLERANCE):
        return "WRONG", "the export's logits differ"
    return "match", ""


def check_model_type(model_type, directory):
    """Return the outcome for one model type."""
    if model_type in MODEL_TYPES:
        return compare_logits(directory, create_checkpoint(model_type, directory, **CASES[model_type]))
    (directory / "config.json").write_text(json.dumps({"model_type": model_type}))
    try:
        zoo.outline(directory)
    except zoo.ZooError:
        return "no family", ""
    return "WRONG", "it opens without a family"


def draw_config_value(name, value, rng):
    """Return another value of the same type for a config key, or `value` if there is no rule for it."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return rng.choice([0.02, 0.3, 0.7]) if value < 1 else rng.choice([0.5, 1.5, 3.0])
    if isinstance(value, int) and name != "vocab_size":
        return rng.choice([1, 2, 3, 4, 6, 8, 16, 24])
    if value in ("silu", "relu", "relu2", "gelu", "gelu_new", "gelu_pytorch_tanh"):
        return rng.choice(["silu", "relu", "relu2", "gelu", "gelu_new"])
    if name == "rope_parameters" and isinstance(value, dict):
        if "rope_theta" in value:
            return value | rng.choice(ROPE_CHOICES) | {"rope_theta": 40.0}
        return {layer_type: rng.choice(ROPE_CHOICES) | {"rope_theta": 40.0} for layer_type in value}
    if name == "layer_types" and value:
        return [rng.choice(value) for _ in value]
    return rng.choice([None, 4]) if value is None else value


def fuzz_family(model_type, directory, rng):
    """Return the outcome for one random config, or None if transformers cannot run it."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    generic_names = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    create_checkpoint(model_type, directory, **CASES[model_type])
    config = json.loads((directory / "config.json").read_text())
    names = [field.name for field in dataclasses.fields(config_class) if field.name in config.keys() - generic_names]
    names = [name for name in names if "token" not in name and not name.endswith("_config")]
    changes = {name: draw_config_value(name, config[name], rng) for name in rng.sample(names, min(4, len(names)))}
    edit_config(directory, **changes)
    try:
        config_values = json.loads((directory / "config.json").read_text())
        oracle.create_random_model(config_values.pop("model_type"), directory, **config_values)
        reference = oracle.open_model(directory, attn_implementation="eager")
        ids = torch.randint(3, 60, (1, 14))
        if not compute_reference_logits(reference, ids, ids).isfinite().all():
            return None
    except Exception:  # transformers raises many types for an inconsistent config.
        return None
    outcome, detail = compare_logits(directory, reference)
    return outcome, f"{changes} {detail}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="the types to try; by default all")
    parser.add_argument("--fuzz", type=int, default=0, metavar="N", help="random configs for each family")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    torch.manual_seed(arguments.seed)
    model_types = arguments.model_types or (MODEL_TYPES if arguments.fuzz else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    counts = Counter()
    for model_type in model_types:
        for _ in range(arguments.fuzz or 1):
            with tempfile.TemporaryDirectory() as name:
                directory = Path(name)
                result = (
                    fuzz_family(model_type, directory, rng)
                    if arguments.fuzz
                    else check_model_type(model_type, directory)
                )
            outcome, detail = result or ("invalid in transformers", "")
            counts[outcome] += 1
            if outcome not in ("match", "no family", "invalid in transformers"):
                print(f"{model_type}: {outcome}: {detail}", flush=True)
    print(f"transformers {transformers.__version__}, {counts.total()} tried: {dict(counts)}")
    sys.exit(1 if counts["WRONG"] else 0)


if __name__ == "__main__":
    main()
