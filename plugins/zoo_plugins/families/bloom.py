"""BigScience's BLOOM."""

import zoo
from zoo_plugins.families import (
    HEADS,
    ByHead,
    HubFamily,
    OneOf,
)
from zoo_plugins.families.settings import Table


class Bloom(HubFamily):
    """ALiBi positions, and a norm after the embedding."""

    architecture = "BloomForCausalLM"
    prefix = "transformer."
    example = {"vocab_size": 64, "hidden_size": 32, "n_layer": 2, "n_head": 4}
    keys = {
        "vocab_size": ("vocab_size", 250880),
        "seq_length": ("context_length", 2048),  # The trained length. ALiBi itself has no limit.
        "hidden_size": ("emb_dim", 64),
        "n_layer": ("n_layers", 2),
        "n_head": ("n_heads", 8),
        "hidden_dropout": ("drop_rate", 0.0),
        "attention_dropout": ("attention.dropout", 0.0),
        "layer_norm_epsilon": ("norm.eps", 1e-5),
        "tie_word_embeddings": (OneOf("head", HEADS), True),
    }
    defaults = {"slow_but_exact": False, "pretraining_tp": 1}
    fixed = {"position": "alibi", "embedding_norm": True}
    requires = {"apply_residual_connection_post_layernorm": False}
    config_aliases = {"n_embed": "hidden_size", "num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    tensors = {
        "embedding": "word_embeddings",
        "decoder.embedding_norm": "word_embeddings_layernorm",
        "decoder.*.norm.0": "h.*.input_layernorm",
        "decoder.*.attention.0.qkv": ByHead("h.*.self_attention.query_key_value"),
        "decoder.*.attention.0.out": "h.*.self_attention.dense",
        "decoder.*.norm.1": "h.*.post_attention_layernorm",
        "decoder.*.feedforward.0.up": "h.*.mlp.dense_h_to_4h",
        "decoder.*.feedforward.0.down": "h.*.mlp.dense_4h_to_h",
        "decoder.final_norm": "ln_f",
    }

    def read(self, config: Table) -> Table:
        if config["slow_but_exact"] and config["pretraining_tp"] > 1:
            raise zoo.ZooError("slow_but_exact with pretraining_tp above 1 is not implemented.")
        return {}
