"""Llama, the tables that its descendants share, and the families that differ from it in one or two details."""

import zoo
from zoo_plugins.families import ACTIVATIONS, HEADS, HubFamily, LayerType, LayerTypes, OneOf, Rope, Rule, get_setting
from zoo_plugins.families.layer_types import create_window_types
from zoo_plugins.families.layouts import Fused, Tensors, join_projections, map_gated_mlp
from zoo_plugins.families.settings import Keys, Table

SIZE_KEYS: Keys = {
    "vocab_size": ("vocab_size", 32000),
    "max_position_embeddings": ("context_length", 2048),
    "hidden_size": ("emb_dim", 4096),
    "num_hidden_layers": ("n_layers", 32),
    "num_attention_heads": ("n_heads", 32),
    "num_key_value_heads": ("attention.n_kv_heads", None),
    "head_dim": ("head_dim", None),
    "intermediate_size": ("feedforward.hidden_dim", 11008),
    "attention_dropout": ("attention.dropout", 0.0),
    "tie_word_embeddings": (OneOf("head", HEADS), False),
}
ACTIVATION_KEY: Keys = {"hidden_act": (OneOf("activation", ACTIVATIONS), "silu")}
LLAMA_KEYS: Keys = SIZE_KEYS | ACTIVATION_KEY | {"rms_norm_eps": ("norm.eps", 1e-6)}
ATTENTION_BIAS_KEY: Keys = {"attention_bias": ("qkv_bias attention.out_bias", False)}
BIAS_KEYS: Keys = ATTENTION_BIAS_KEY | {"mlp_bias": ("bias", False)}

QK_NORM_TENSORS: Tensors = {
    "decoder.*.attention.0.norm.0": "layers.*.self_attn.q_norm",
    "decoder.*.attention.0.norm.1": "layers.*.self_attn.k_norm",
}
GATE_UP_TENSORS: Tensors = {
    "decoder.*.feedforward.0.gate": Fused("layers.*.mlp.gate_up_proj", 0, 2),
    "decoder.*.feedforward.0.up": Fused("layers.*.mlp.gate_up_proj", 1, 2),
}


class LlamaBase(HubFamily):
    """The tables of a model with RMSNorm, rotary positions, grouped-query attention and a gated MLP."""

    prefix = "model."
    example: Table = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "intermediate_size": 48,
        "head_dim": 8,
    }
    keys: Keys = LLAMA_KEYS
    fixed = {"norm": "rmsnorm", "feedforward": "gated", "bias": False}
    rules: list[Rule] = [Rope()]
    tensors: Tensors = {
        "embedding": "embed_tokens",
        "decoder.*.norm.0": "layers.*.input_layernorm",
        "decoder.*.attention.0.qkv": join_projections("layers.*.self_attn"),
        "decoder.*.attention.0.out": "layers.*.self_attn.o_proj",
        "decoder.*.norm.1": "layers.*.post_attention_layernorm",
        **map_gated_mlp("decoder.*.feedforward.0", "layers.*.mlp"),
        "decoder.final_norm": "norm",
    }
    optional = ["*rotary_emb.inv_freq"]


def check_divisible_width(model: zoo.Model) -> None:
    """Raise `ZooError` unless `n_heads` divides `emb_dim`, which some config classes require even with `head_dim`."""
    if get_setting(model, "emb_dim") % get_setting(model, "n_heads"):
        raise zoo.ZooError("this model type requires emb_dim to be a multiple of n_heads.")


class Llama(LlamaBase):
    """Llama, and SmolLM up to version 2."""

    architecture = "LlamaForCausalLM"
    keys = LLAMA_KEYS | BIAS_KEYS
    harmless = ["pretraining_tp"]

    def write(self, model: zoo.Model) -> Table:
        check_divisible_width(model)
        return {}


class SmolLM3(LlamaBase):
    """Llama with no position encoding in every fourth layer."""

    architecture = "SmolLM3ForCausalLM"
    keys = LLAMA_KEYS | BIAS_KEYS
    defaults = {
        "vocab_size": 128256,
        "max_position_embeddings": 32768,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    }
    rules = [
        Rope(2e6),
        create_window_types(lambda config, index: config["use_sliding_window"] and not _has_rope(config, index), None),
        LayerTypes(
            {"rope": LayerType(), "nope": LayerType(fixed={"position": "none"})},
            lambda config, index: "rope" if _has_rope(config, index) else "nope",
            config_key=None,
            write_types=lambda names: {"no_rope_layers": [int(name == "rope") for name in names]},
        ),
    ]

    def write(self, model: zoo.Model) -> Table:
        return {"use_sliding_window": get_setting(model, "attention.window") is not None}


def _has_rope(config: Table, index: int) -> bool:
    if config["no_rope_layers"] is None:
        return (index + 1) % config["no_rope_layer_interval"] != 0
    return bool(config["no_rope_layers"][index])  # Despite the key's name, 1 means that the layer has RoPE.


class Ernie45(LlamaBase):
    """ERNIE 4.5: Llama with interleaved rotary pairs."""

    architecture = "Ernie4_5ForCausalLM"
    keys = {name: key for name, key in LLAMA_KEYS.items() if name != "attention_dropout"}
    keys |= {"use_bias": ("bias", False)}
    defaults = {
        "vocab_size": 103424,
        "max_position_embeddings": 131072,
        "hidden_size": 1024,
        "num_hidden_layers": 18,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "intermediate_size": 3072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    rules = [Rope(5e5, layout="interleaved")]
