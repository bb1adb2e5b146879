"""Seeded random combinations of all built-in parts, checked against the properties that every model must have."""

import random
from functools import cache
from typing import Literal, get_args, get_origin

import pytest

import zoo
from support import build_tiny_model
from support.model_properties import assert_all_properties
from zoo.registry.part_config import find_part

SEEDS = range(40)
LAYER_COUNT = 3
LAYER_KINDS = ("block", "norm", "attention", "feedforward", "activation")
STACK_KINDS = ("embedding", "position", "stack", "head", "init")
LAYER_POSITIONS = ("none", "alibi", "relative", {"type": "rotary", "base": 50.0})

# Values to draw for numeric options, by option name. Booleans and literals are drawn from their types.
OPTION_VALUES = {
    "window": [3, 5],
    "softcap": [2.0],
    "multiplier": [1.5],
    "residual_multiplier": [0.5],
    "chunk_size": [4],
    "loops": [3],
    "prelude": [1],
}


@cache
def get_registry():
    return zoo.Registry()


def list_part_names(kind):
    """Return the built-in parts of `kind` that fit a decoder-only model."""
    return [name for name in get_registry().list_plugin_entries("gpt-zoo")[kind] if "cross" not in name]


def draw_part(kind, seed, rng):
    """Return a part with random options. Consecutive seeds cycle through all names, in an order for each kind."""
    names = list_part_names(kind)
    cycle, index = divmod(seed, len(names))
    random.Random(f"{kind} {cycle}").shuffle(names)
    table = {"type": names[index]}
    for name, option in find_part(get_registry(), kind, table["type"]).signature.options.items():
        values = OPTION_VALUES.get(name)
        if option.annotation is bool:
            values = [True, False]
        elif get_origin(option.annotation) is Literal:
            values = get_args(option.annotation)
        if values and rng.random() < 0.5:
            table[name] = rng.choice(values)
    return table


def draw_variant(seed):
    rng = random.Random(seed)
    variant = {kind: draw_part(kind, seed, rng) for kind in LAYER_KINDS + STACK_KINDS}
    variant |= {key: rng.random() < 0.5 for key in ("bias", "qkv_bias", "embedding_norm")}
    variant |= {"n_layers": LAYER_COUNT, "drop_rate": 0.1}
    attention_options = find_part(get_registry(), "attention", variant["attention"]["type"]).signature.options
    if "n_kv_heads" in attention_options:
        variant["attention"]["n_kv_heads"] = rng.choice([1, 2, 4])
    if variant["block"]["type"] == "per_layer":
        variant["block"]["width"] = 4
        variant["layer_inputs"] = {"type": "per_layer_embedding", "width": 4}

    # The last layer differs from the others. A layer that reads shared keys needs a source of its own shape.
    last_layer = {kind: draw_part(kind, seed + 1000, rng) for kind in rng.sample(LAYER_KINDS, 2)}
    if last_layer.get("attention", {}).get("type") == "shared_kv":
        del last_layer["attention"]
    if variant["attention"]["type"] == "shared_kv" and variant["block"]["type"] == "feedforward_only":
        last_layer.pop("block", None)
    if rng.random() < 0.4 and variant["position"]["type"] not in ("learned", "sinusoidal"):
        last_layer["position"] = rng.choice(LAYER_POSITIONS)
    variant["layers"] = {"-1:": last_layer}
    return variant


def build_random_model(seed):
    variant = draw_variant(seed)
    try:
        model = build_tiny_model(registry=get_registry(), **variant)
    except zoo.ZooError as error:
        if "cannot apply the position" not in str(error):
            raise
        model = build_tiny_model(registry=get_registry(), **variant | {"position": "sinusoidal", "layers": {}})
    if any(layer["norm"].name == "none" for layer in model.variant.stacks["decoder"].layers):
        for linear in model.linear_layers().values():  # Without norms, the activations would overflow.
            linear.weight.data *= 0.2
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_random_variant_has_all_model_properties(seed):
    assert_all_properties(build_random_model(seed))


def test_random_variants_contain_every_built_in_part():
    used_parts = {
        (config.kind, config.name)
        for seed in SEEDS
        for config in build_random_model(seed).variant.iterate_part_configs()
    }
    kinds = (*LAYER_KINDS, *STACK_KINDS, "layer_inputs")
    assert {(kind, name) for kind in kinds for name in list_part_names(kind)} - used_parts == set()
