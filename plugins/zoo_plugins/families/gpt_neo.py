"""EleutherAI's GPT-Neo."""

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    HEADS,
    HubFamily,
    LayerType,
    LayerTypes,
    OneOf,
)
from zoo_plugins.families.layouts import join_projections
from zoo_plugins.families.settings import Table


def _derive_layer_type(config: Table, index: int) -> str:
    """Return a layer's entry in `attention_types`, which is a list of patterns and their repeat counts."""
    for pattern, repeat_count in config["attention_types"] or [[["global", "local"], 12]]:
        if index < len(pattern) * repeat_count:
            return pattern[index % len(pattern)]
        index -= len(pattern) * repeat_count
    raise zoo.ZooError("attention_types describes fewer layers than num_layers.")


class GPTNeo(HubFamily):
    """GPT-2 with unscaled attention scores, and a window in some layers."""

    architecture = "GPTNeoForCausalLM"
    prefix = "transformer."
    example = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
    }
    keys = {
        "vocab_size": ("vocab_size", 50257),
        "max_position_embeddings": ("context_length", 2048),
        "hidden_size": ("emb_dim", 2048),
        "num_layers": ("n_layers", 24),
        "num_heads": ("n_heads", 16),
        "intermediate_size": ("feedforward.hidden_dim", None),
        "activation_function": (OneOf("activation", ACTIVATIONS), "gelu_new"),
        "resid_dropout": ("drop_rate", 0.0),
        "attention_dropout": ("attention.dropout", 0.0),
        "layer_norm_epsilon": ("norm.eps", 1e-5),
        "tie_word_embeddings": (OneOf("head", HEADS), True),
    }
    defaults = {"attention_types": None}
    fixed = {"qkv_bias": False, "attention.scale": 1.0}
    rules = [
        LayerTypes(
            {"global": LayerType(), "local": LayerType({"window_size": ("attention.window", 256)})},
            _derive_layer_type,
            config_key="attention_layers",
            write_types=lambda names: {"attention_types": [[names, 1]]},
            layer_count_key="num_layers",
        )
    ]
    harmless = ["embed_dropout"]
    config_aliases = {"num_attention_heads": "num_heads", "num_hidden_layers": "num_layers"}
    tensors = {
        "embedding": "wte",
        "decoder.position": "wpe",
        "decoder.*.norm.0": "h.*.ln_1",
        "decoder.*.attention.0.qkv": join_projections("h.*.attn.attention"),
        "decoder.*.attention.0.out": "h.*.attn.attention.out_proj",
        "decoder.*.norm.1": "h.*.ln_2",
        "decoder.*.feedforward.0.up": "h.*.mlp.c_fc",
        "decoder.*.feedforward.0.down": "h.*.mlp.c_proj",
        "decoder.final_norm": "ln_f",
    }
    optional = ["h.*.attn.attention.bias", "h.*.attn.attention.masked_bias"]
