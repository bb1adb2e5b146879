"""BART and Marian, which descend from the 2017 Transformer."""

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    HubFamily,
    OneOf,
)
from zoo_plugins.families.layouts import Tensors, join_projections
from zoo_plugins.families.settings import Table


def _map_stack(name: str) -> Tensors:
    return {
        f"{name}.position": f"{name}.embed_positions",
        f"{name}.embedding_norm": f"{name}.layernorm_embedding",
        f"{name}.*.attention.0.qkv": join_projections(f"{name}.layers.*.self_attn"),
        f"{name}.*.attention.0.out": f"{name}.layers.*.self_attn.out_proj",
        f"{name}.*.norm.0": f"{name}.layers.*.self_attn_layer_norm",
        f"{name}.*.feedforward.0.up": f"{name}.layers.*.fc1",
        f"{name}.*.feedforward.0.down": f"{name}.layers.*.fc2",
        f"{name}.*.norm.1": f"{name}.layers.*.final_layer_norm",
    }


class Bart(HubFamily):
    """The 2017 Transformer with learned positions, GELU and a norm after the embedding."""

    architecture = "BartForConditionalGeneration"
    prefix = "model."
    example = {
        "vocab_size": 64,
        "d_model": 32,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
    }
    keys = {
        "vocab_size": ("vocab_size", 50265),
        "max_position_embeddings": ("context_length", 1024),
        "d_model": ("emb_dim", 1024),
        "encoder_layers": ("n_layers", 12),
        "encoder_attention_heads": ("n_heads", 16),
        "encoder_ffn_dim": ("feedforward.hidden_dim", 4096),
        "decoder_layers": ("decoder.n_layers", 12),
        "decoder_attention_heads": ("decoder.n_heads", 16),
        "decoder_ffn_dim": ("decoder.feedforward.hidden_dim", 4096),
        "activation_function": (OneOf("activation", ACTIVATIONS), "gelu"),
        "dropout": ("drop_rate", 0.1),
        "attention_dropout": ("attention.dropout decoder.block.cross_attention.dropout", 0.0),
        "scale_embedding": ("embedding.scale", False),
    }
    fixed = {
        "encoder": {},
        "block": "post_ln",
        "decoder.block": "post_ln_cross",
        "position.offset": 2,
        "embedding_norm": True,
        "head.bias": True,
    }
    tensors = {
        "embedding": "shared",
        **_map_stack("encoder"),
        **_map_stack("decoder"),
        "decoder.*.cross_attention.0.q": "decoder.layers.*.encoder_attn.q_proj",
        "decoder.*.cross_attention.0.kv": join_projections("decoder.layers.*.encoder_attn", "k_proj v_proj"),
        "decoder.*.cross_attention.0.out": "decoder.layers.*.encoder_attn.out_proj",
        "decoder.*.norm.2": "decoder.layers.*.encoder_attn_layer_norm",
    }
    requires = {"tie_word_embeddings": True}  # Untied, each stack would have its own embedding.
    harmless = ["encoder_layerdrop", "decoder_layerdrop", "activation_dropout", "is_decoder"]
    config_aliases = {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }
    aliases = {f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")}
    optional = ["encoder.version", "decoder.version"]

    def stored(self, address: str, model: zoo.Model) -> zoo.Stored:
        if address == "head.out.bias":
            return zoo.Stored(
                ["final_logits_bias"], lambda tensors: tensors[0][0], lambda bias: [bias[None]], zeros=True
            )
        return super().stored(address, model)


class Marian(Bart):
    """The 2017 Transformer, as in the OPUS-MT translation models."""

    architecture = "MarianMTModel"
    defaults = {"vocab_size": 58101, "decoder_vocab_size": None}
    fixed = {
        "encoder": {},
        "block": "post_ln",
        "decoder.block": "post_ln_cross",
        "position": "sinusoidal",
        "position.layout": "halves",
        "head.bias": True,
    }
    requires = Bart.requires | {"share_encoder_decoder_embeddings": True}
    optional = ["*.embed_positions.weight"]  # Older checkpoints store the sinusoids.

    def read(self, config: Table) -> Table:
        if config["decoder_vocab_size"] not in (None, config["vocab_size"]):
            raise zoo.ZooError("decoder_vocab_size differs from vocab_size, which is not implemented.")
        return {}
