"""Meta's OPT."""

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    HEADS,
    HubFamily,
    OneOf,
)
from zoo_plugins.families.layouts import join_projections
from zoo_plugins.families.settings import Table


class OPT(HubFamily):
    """GPT-2 with ReLU, and two unused rows before the first position."""

    architecture = "OPTForCausalLM"
    prefix = "model."
    example = {
        "vocab_size": 64,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "ffn_dim": 48,
    }
    keys = {
        "vocab_size": ("vocab_size", 50272),
        "max_position_embeddings": ("context_length", 2048),
        "hidden_size": ("emb_dim", 768),
        "num_hidden_layers": ("n_layers", 12),
        "num_attention_heads": ("n_heads", 12),
        "ffn_dim": ("feedforward.hidden_dim", 3072),
        "activation_function": (OneOf("activation", ACTIVATIONS), "relu"),
        "dropout": ("drop_rate", 0.1),
        "attention_dropout": ("attention.dropout", 0.0),
        "do_layer_norm_before": (OneOf("block", {True: "pre_ln", False: "post_ln"}), True),
        "enable_bias": ("qkv_bias attention.out_bias feedforward.linear_bias", True),
        "layer_norm_elementwise_affine": (OneOf("norm", {True: "layernorm", False: "layernorm_weightless"}), True),
        "tie_word_embeddings": (OneOf("head", HEADS), True),
    }
    defaults = {"word_embed_proj_dim": None, "_remove_final_layer_norm": False}
    fixed = {"position.offset": 2}
    harmless = ["layerdrop"]
    tensors = {
        "embedding": "decoder.embed_tokens",
        "decoder.position": "decoder.embed_positions",
        "decoder.*.norm.0": "decoder.layers.*.self_attn_layer_norm",
        "decoder.*.attention.0.qkv": join_projections("decoder.layers.*.self_attn"),
        "decoder.*.attention.0.out": "decoder.layers.*.self_attn.out_proj",
        "decoder.*.norm.1": "decoder.layers.*.final_layer_norm",
        "decoder.*.feedforward.0.up": "decoder.layers.*.fc1",
        "decoder.*.feedforward.0.down": "decoder.layers.*.fc2",
        "decoder.final_norm": "decoder.final_layer_norm",
    }

    def read(self, config: Table) -> Table:
        if config["word_embed_proj_dim"] not in (None, config["hidden_size"]):
            raise zoo.ZooError("word_embed_proj_dim differs from hidden_size, which is not implemented.")
        return {"final_norm": False} if config["_remove_final_layer_norm"] else {}

    def write(self, model: zoo.Model) -> Table:
        return {"_remove_final_layer_norm": model.variant["block"].name == "pre_ln" and not model.variant["final_norm"]}
