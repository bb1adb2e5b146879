"""EleutherAI's GPT-NeoX and Pythia."""

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    HEADS,
    ByHead,
    HubFamily,
    OneOf,
    Rope,
    get_setting,
)
from zoo_plugins.families.settings import Table


class GPTNeoX(HubFamily):
    """Parallel blocks, and rotary positions on part of each head."""

    architecture = "GPTNeoXForCausalLM"
    prefix = "gpt_neox."
    example = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 48,
    }
    keys = {
        "vocab_size": ("vocab_size", 50432),
        "max_position_embeddings": ("context_length", 2048),
        "hidden_size": ("emb_dim", 6144),
        "num_hidden_layers": ("n_layers", 44),
        "num_attention_heads": ("n_heads", 64),
        "intermediate_size": ("feedforward.hidden_dim", 24576),
        "hidden_act": (OneOf("activation", ACTIVATIONS), "gelu"),
        "hidden_dropout": ("drop_rate", 0.0),
        "attention_dropout": ("attention.dropout", 0.0),
        "attention_bias": ("qkv_bias attention.out_bias", True),
        "layer_norm_eps": ("norm.eps", 1e-5),
        "use_parallel_residual": (OneOf("block", {True: "parallel", False: "pre_ln"}), True),
        "tie_word_embeddings": (OneOf("head", HEADS), False),
    }
    rules = [Rope(fraction=0.25, base_key="rotary_emb_base", fraction_key="rotary_pct")]
    harmless = ["is_decoder"]
    tensors = {
        "embedding": "embed_in",
        "decoder.*.norm.0": "layers.*.input_layernorm",
        "decoder.*.attention.0.qkv": ByHead("layers.*.attention.query_key_value"),
        "decoder.*.attention.0.out": "layers.*.attention.dense",
        "decoder.*.norm.1": "layers.*.post_attention_layernorm",
        "decoder.*.feedforward.0.up": "layers.*.mlp.dense_h_to_4h",
        "decoder.*.feedforward.0.down": "layers.*.mlp.dense_4h_to_h",
        "decoder.final_norm": "final_layer_norm",
        "head.out": "embed_out",
    }
    optional = ["layers.*.attention.bias", "layers.*.attention.masked_bias", "*rotary_emb.inv_freq"]
    aliases = {"lm_head.weight": "embed_out.weight"}

    def write(self, model: zoo.Model) -> Table:
        legacy = {
            "rotary_emb_base": get_setting(model, "position.base"),
            "rotary_pct": get_setting(model, "position.fraction"),
        }
        return {name: value for name, value in legacy.items() if value is not None}
