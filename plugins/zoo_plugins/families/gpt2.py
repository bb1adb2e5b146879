"""OpenAI's GPT and GPT-2, which store their linear weights transposed."""

import math

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    HEADS,
    HubFamily,
    OneOf,
    Transposed,
    get_setting,
)
from zoo_plugins.families.layer_types import get_layer_count
from zoo_plugins.families.layouts import Tensors
from zoo_plugins.families.settings import Keys, Table

SHARED_KEYS: Keys = {
    "n_embd": ("emb_dim", 768),
    "n_layer": ("n_layers", 12),
    "n_head": ("n_heads", 12),
    "resid_pdrop": ("drop_rate", 0.1),
    "attn_pdrop": ("attention.dropout", 0.1),
    "layer_norm_epsilon": ("norm.eps", 1e-5),
    "tie_word_embeddings": (OneOf("head", HEADS), True),
}
BLOCK_TENSORS: Tensors = {
    "decoder.*.norm.0": "h.*.ln_1",
    "decoder.*.attention.0.qkv": Transposed("h.*.attn.c_attn"),
    "decoder.*.attention.0.out": Transposed("h.*.attn.c_proj"),
    "decoder.*.norm.1": "h.*.ln_2",
    "decoder.*.feedforward.0.up": Transposed("h.*.mlp.c_fc"),
    "decoder.*.feedforward.0.down": Transposed("h.*.mlp.c_proj"),
}
CONFIG_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
SUMMARY_KEYS = [
    "summary_type",
    "summary_use_proj",
    "summary_activation",
    "summary_proj_to_labels",
    "summary_first_dropout",
]


class GPT2(HubFamily):
    """GPT-2 and DistilGPT-2."""

    architecture = "GPT2LMHeadModel"
    prefix = "transformer."
    example = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32}
    keys = SHARED_KEYS | {
        "vocab_size": ("vocab_size", 50257),
        "n_positions": ("context_length", 1024),
        "n_inner": ("feedforward.hidden_dim", None),
        "activation_function": (OneOf("activation", ACTIVATIONS), "gelu_new"),
    }
    defaults = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    requires = {"add_cross_attention": False}
    harmless = ["embd_pdrop", "reorder_and_upcast_attn", *SUMMARY_KEYS]
    config_aliases = CONFIG_ALIASES
    tensors = BLOCK_TENSORS | {"embedding": "wte", "decoder.position": "wpe", "decoder.final_norm": "ln_f"}
    optional = ["h.*.attn.bias", "h.*.attn.masked_bias"]

    def read(self, config: Table) -> Table:
        scale = None if config["scale_attn_weights"] else 1.0
        if not config["scale_attn_by_inverse_layer_idx"]:
            return {"attention.scale": scale}
        scale = scale or (config["n_embd"] // config["n_head"]) ** -0.5
        layer_indices = range(get_layer_count(config, "n_layer"))
        return {f"layers.{index}.attention.scale": scale / (index + 1) for index in layer_indices}

    def write(self, model: zoo.Model) -> Table:
        first_scale = get_setting(model, "attention.scale", 0) or 0
        last_scale = get_setting(model, "attention.scale", -1) or 0
        return {
            "scale_attn_weights": first_scale != 1,
            "scale_attn_by_inverse_layer_idx": not math.isclose(first_scale, last_scale),
            "embd_pdrop": get_setting(model, "drop_rate"),
        }


class GPT1(HubFamily):
    """The first GPT: Post-LN, and its "gelu" is the tanh approximation."""

    architecture = "OpenAIGPTLMHeadModel"
    prefix = "transformer."
    example = GPT2.example
    keys = SHARED_KEYS | {
        "vocab_size": ("vocab_size", 40478),
        "n_positions": ("context_length", 512),
        "afn": (
            OneOf("activation", {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}),
            "gelu",
        ),
    }
    fixed = {"block": "post_ln"}
    harmless = ["embd_pdrop", *SUMMARY_KEYS]
    config_aliases = CONFIG_ALIASES
    tensors = BLOCK_TENSORS | {"embedding": "tokens_embed", "decoder.position": "positions_embed"}
    optional = ["h.*.attn.bias", "position_ids"]

    def write(self, model: zoo.Model) -> Table:
        return {"embd_pdrop": get_setting(model, "drop_rate")}
