"""Mamba-2, and the tables that the families with Mamba-2 layers share."""

import math
from typing import Any

import zoo
from zoo_plugins.families import ACTIVATIONS, HEADS, HubFamily, OneOf, get_setting
from zoo_plugins.families.layouts import Tensors
from zoo_plugins.families.settings import Key, Keys, Table

ENCODED_INFINITY = {"__float__": "Infinity"}  # transformers writes infinity to JSON in this form.


class TimeStepLimit(Key):
    """Converts a config's `[minimum, maximum]` to the two time step options of the Mamba-2 part at `key`."""

    def read_value(self, name: str, value: Any) -> Table:
        if value is None:
            return {}
        if len(value) != 2:
            raise zoo.ZooError(f"{name} must be [minimum, maximum], got {value}.")
        minimum, maximum = value
        is_unbounded = maximum in (math.inf, ENCODED_INFINITY)
        return {f"{self.key}.min_time_step": minimum, f"{self.key}.max_time_step": None if is_unbounded else maximum}

    def write_value(self, model: zoo.Model, layer: int | None = None) -> Any:
        minimum = get_setting(model, f"{self.key}.min_time_step", layer)
        maximum = get_setting(model, f"{self.key}.max_time_step", layer)
        if not minimum and maximum is None:
            return None
        return [minimum, ENCODED_INFINITY if maximum is None else maximum]


def map_mamba_keys(part: str) -> Keys:
    """Return the `keys` entries, spelled as in Granite and Falcon-H1, for the Mamba-2 part at the dotted key `part`."""
    return {
        "mamba_n_heads": (f"{part}.n_ssm_heads", 128),
        "mamba_d_head": (f"{part}.ssm_head_dim", "auto"),
        "mamba_d_state": (f"{part}.state_dim", 256),
        "mamba_n_groups": (f"{part}.n_groups", 1),
        "mamba_d_conv": (f"{part}.kernel_size", 4),
        "mamba_conv_bias": (f"{part}.conv_bias", True),
        "mamba_proj_bias": (f"{part}.in_bias", False),
        "time_step_limit": (TimeStepLimit(part), (0.0, math.inf)),
    }


def map_mamba_tensors(address: str, module: str) -> Tensors:
    """Return the `tensors` entries of the Mamba-2 part at `address`, which the checkpoint calls `module`."""
    names = {"conv": "conv1d", "out": "out_proj"} | {
        name: name for name in ("in_proj", "A_log", "dt_bias", "D", "norm")
    }
    return {f"{address}.{name}": f"{module}.{stored_name}" for name, stored_name in names.items()}


def compute_expansion_factor(model: zoo.Model) -> int | None:
    """Return the Mamba-2 layers' width over `emb_dim`, or None if there are none. It must be an integer."""
    head_count = get_setting(model, "attention.n_ssm_heads")
    if head_count is None:
        return None
    width = head_count * get_setting(model, "attention.ssm_head_dim")
    if width % model.variant["emb_dim"]:
        raise zoo.ZooError(f"this model type requires n_ssm_heads × ssm_head_dim={width} to be a multiple of emb_dim.")
    return width // model.variant["emb_dim"]


# Mamba-2's own spelling, which Nemotron-H shares.
MAMBA_KEYS: Keys = {
    "n_groups": ("attention.n_groups", 8),
    "conv_kernel": ("attention.kernel_size", 4),
    "use_conv_bias": ("attention.conv_bias", True),
    "use_bias": ("attention.in_bias attention.out_bias", False),
    "time_step_limit": (TimeStepLimit("attention"), (0.0, math.inf)),
}
HARMLESS_MAMBA_KEYS = ["chunk_size", "expand", "rescale_prenorm_residual", "residual_in_fp32"]
HARMLESS_MAMBA_KEYS += ["time_step_floor", "time_step_max", "time_step_min"]


class Mamba2(HubFamily):
    """A stack of Mamba-2 layers, with no attention and no MLP."""

    architecture = "Mamba2ForCausalLM"
    prefix = "backbone."
    example = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
    example |= {"num_heads": 8, "head_dim": 8, "state_size": 6, "n_groups": 2}
    keys = MAMBA_KEYS | {
        "vocab_size": ("vocab_size", 32768),
        "max_position_embeddings": ("context_length", 131072),  # The architecture has no limit of its own.
        "hidden_size": ("emb_dim", 4096),
        "num_hidden_layers": ("n_layers", 64),
        "num_heads": ("attention.n_ssm_heads n_heads", 128),
        "head_dim": ("attention.ssm_head_dim head_dim", 64),
        "state_size": ("attention.state_dim", 128),
        "hidden_act": (OneOf("attention.conv_activation", ACTIVATIONS), "silu"),
        "layer_norm_epsilon": ("norm.eps attention.eps", 1e-5),
        "tie_word_embeddings": (OneOf("head", HEADS), False),
    }
    fixed = {"block": "attention_only", "attention": "mamba2", "norm": "rmsnorm", "position": "none", "bias": False}
    harmless = [*HARMLESS_MAMBA_KEYS, "time_step_rank"]
    tensors = {
        "embedding": "embeddings",
        "decoder.*.norm.0": "layers.*.norm",
        **map_mamba_tensors("decoder.*.attention.0", "layers.*.mixer"),
        "decoder.final_norm": "norm_f",
    }
    renamed = {r"(^|\.)embedding\.": r"\1embeddings."}

    def write(self, model: zoo.Model) -> Table:
        return {"expand": compute_expansion_factor(model)}
