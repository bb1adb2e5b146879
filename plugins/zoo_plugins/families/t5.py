"""Google's T5 and Flan-T5."""

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    ByPart,
    HubFamily,
    OneOf,
    get_setting,
)
from zoo_plugins.families.bart import Bart
from zoo_plugins.families.layouts import Tensors, join_projections
from zoo_plugins.families.settings import Table


def _map_stack(name: str, feedforward_index: int) -> Tensors:
    layer = f"{name}.block.*.layer"
    mlp = f"{layer}.{feedforward_index}.DenseReluDense"
    return {
        f"{name}.position": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.*.norm.0": f"{layer}.0.layer_norm",
        f"{name}.*.attention.0.qkv": join_projections(f"{layer}.0.SelfAttention", "q k v"),
        f"{name}.*.attention.0.out": f"{layer}.0.SelfAttention.o",
        f"{name}.*.norm.1": f"{layer}.{feedforward_index}.layer_norm",
        f"{name}.*.feedforward.0.gate": f"{mlp}.wi_0",
        f"{name}.*.feedforward.0.up": ByPart(mlp=f"{mlp}.wi", gated=f"{mlp}.wi_1"),
        f"{name}.*.feedforward.0.down": f"{mlp}.wo",
        f"{name}.final_norm": f"{name}.final_layer_norm",
    }


class T5(HubFamily):
    """T5 and Flan-T5: Pre-LN with RMSNorm, relative positions, no biases and unscaled attention scores."""

    architecture = "T5ForConditionalGeneration"
    example = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    keys = {
        "vocab_size": ("vocab_size", 32128),
        "n_positions": ("context_length", 512),  # The trained length. Relative positions have no limit.
        "d_model": ("emb_dim", 512),
        "d_kv": ("head_dim", 64),
        "d_ff": ("feedforward.hidden_dim", 2048),
        "num_layers": ("n_layers", 6),
        "num_decoder_layers": ("decoder.n_layers", None),
        "num_heads": ("n_heads", 8),
        "relative_attention_num_buckets": ("position.buckets", 32),
        "relative_attention_max_distance": ("position.max_distance", 128),
        "dropout_rate": ("drop_rate", 0.1),
        "layer_norm_epsilon": ("norm.eps", 1e-6),
    }
    defaults = {"feed_forward_proj": "relu"}
    fixed = {
        "encoder": {},
        "decoder.block": "pre_ln_cross",
        "decoder.block.cross_attention.scale": 1.0,
        "attention.scale": 1.0,
        "position": "relative",
        "norm": "rmsnorm",
        "bias": False,
        "feedforward.float32_output": True,
    }
    harmless = ["is_decoder"]
    config_aliases = {
        "hidden_size": "d_model",
        "head_dim": "d_kv",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
    }
    tensors = {
        "embedding": "shared",
        **_map_stack("encoder", 1),
        **_map_stack("decoder", 2),
        "decoder.*.norm.2": "decoder.block.*.layer.1.layer_norm",
        "decoder.*.cross_attention.0.q": "decoder.block.*.layer.1.EncDecAttention.q",
        "decoder.*.cross_attention.0.kv": join_projections("decoder.block.*.layer.1.EncDecAttention", "k v"),
        "decoder.*.cross_attention.0.out": "decoder.block.*.layer.1.EncDecAttention.o",
    }
    aliases = Bart.aliases
    optional = ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]

    def read_config(self, config: Table, files: zoo.Files | None) -> Table:
        table = super().read_config(config, files)
        # New configs say that the head is tied even where it isn't. Only the tensor names show that.
        if files and table["head"] == "tied" and not table["head.scale"]:
            table["head"] = "linear" if "lm_head.weight" in files.tensor_names() else "tied"
        return table

    def read(self, config: Table) -> Table:
        projection = config["feed_forward_proj"]
        implied_activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        activation = config.get("dense_act_fn", implied_activation)
        is_gated = config.get("is_gated_act", projection.startswith("gated-"))
        tied = config.get("tie_word_embeddings") is not False
        return {
            **OneOf("activation", ACTIVATIONS).read_value("dense_act_fn", activation),
            **({"feedforward": "gated"} if is_gated else {}),
            "head": "tied" if tied else "linear",
            "head.scale": config.get("scale_decoder_outputs", tied),
        }

    def write(self, model: zoo.Model) -> Table:
        activation = OneOf("activation", ACTIVATIONS).write_value(model) or "relu"
        return {
            "feed_forward_proj": ("gated-" if get_setting(model, "feedforward") == "gated" else "") + activation,
            "dense_act_fn": activation,
            "tie_word_embeddings": model.head.tied,
            "scale_decoder_outputs": bool(get_setting(model, "head.scale")),
        }
