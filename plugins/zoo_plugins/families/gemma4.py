"""Gemma 4, whose layers differ in head width, MLP width and the source of their keys and values."""

import zoo
from zoo_plugins.families import (
    FULL,
    SLIDING,
    MultimodalFamily,
    Rope,
    Rule,
    get_setting,
)
from zoo_plugins.families.gemma import GEMMA2_DEFAULTS, GEMMA2_KEYS, Gemma3Text
from zoo_plugins.families.layer_types import (
    create_window_rope_rules,
    get_layer_count,
    select_layers,
)
from zoo_plugins.families.layouts import Tensors, map_stacked_experts
from zoo_plugins.families.llama import (
    LlamaBase,
)
from zoo_plugins.families.rope import FRACTION
from zoo_plugins.families.settings import KeyTable, Table, list_layer_indices

OMITTED = object()  # A null per_layer_config means no overrides, and an omitted one means the older keys.
PER_LAYER_KEYS = {"head_dim": "head_dim", "num_key_value_heads": "attention.n_kv_heads"}
EXPERT_TENSORS: Tensors = {
    "decoder.*.experts.0.router": "layers.*.router.proj",
    "decoder.*.experts.0.norm.0.weight": "layers.*.router.scale",
    "decoder.*.experts.0.norm.1": "layers.*.pre_feedforward_layernorm_2",
    "decoder.*.experts.0.norm.2": "layers.*.post_feedforward_layernorm_2",
    "decoder.*.experts.0.expert_scale": "layers.*.router.per_expert_scale",
    **map_stacked_experts("layers.*.experts.gate_up_proj", "layers.*.experts.down_proj", "decoder.*.experts.0"),
}


def _list_layer_types(config: Table) -> list[str]:
    layer_count = get_layer_count(config)
    layer_types = config["layer_types"] or [SLIDING if (index + 1) % 6 else FULL for index in range(layer_count)]
    return [*layer_types[:-1], FULL]  # transformers forces the last layer to be global.


def _read_layer_overrides(config: Table) -> dict[int, Table]:
    """Return `per_layer_config`, which older configs express with two keys for the global layers."""
    if config["per_layer_config"] is not OMITTED:
        return {int(index): values for index, values in (config["per_layer_config"] or {}).items()}
    values = {"head_dim": config["global_head_dim"]}
    if config["attention_k_eq_v"] and config["num_global_key_value_heads"]:
        values["num_key_value_heads"] = config["num_global_key_value_heads"]
    return {index: values for index, layer_type in enumerate(config["layer_types"]) if layer_type == FULL}


class AttentionByLayer(Rule):
    """Each layer's head sizes, and whether it reuses the keys and values of the last layer of its type."""

    def get_defaults(self) -> Table:
        return {
            "per_layer_config": OMITTED,
            "global_head_dim": 512,
            "num_global_key_value_heads": None,
            "attention_k_eq_v": False,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
        }

    def read_keys(self, config: Table) -> Table:
        layer_types = config["layer_types"]
        first_shared_index = len(layer_types) - config["num_kv_shared_layers"]
        source_indices = {name: index for index, name in enumerate(layer_types[: max(first_shared_index, 0)])}
        overrides = _read_layer_overrides(config)
        table: Table = {}
        for index, layer_type in enumerate(layer_types):
            layer_config = overrides.get(index, {})
            if unknown := layer_config.keys() - PER_LAYER_KEYS.keys():
                raise zoo.ZooError(f"per_layer_config sets {', '.join(sorted(unknown))}, which is not implemented.")
            settings = {key: (config | layer_config)[name] for name, key in PER_LAYER_KEYS.items()}
            if index >= first_shared_index:
                if layer_type not in source_indices:
                    raise zoo.ZooError(f"num_kv_shared_layers leaves no {layer_type} layer with its own keys.")
                settings |= self._read_shared_layer(config, layer_type, source_indices[layer_type])
            elif config["attention_k_eq_v"] and layer_type == FULL:
                settings["attention.keys_as_values"] = True
            table |= select_layers([index], settings)
        return table

    def write_keys(self, model: zoo.Model, layer: int | None = None) -> Table:
        layer_indices = list_layer_indices(model)
        per_layer_config = {}
        for index in layer_indices:
            values = {name: get_setting(model, key, index) for name, key in PER_LAYER_KEYS.items()}
            values = {
                name: value for name, value in values.items() if value != get_setting(model, PER_LAYER_KEYS[name])
            }
            if values:
                per_layer_config[str(index)] = values
        return {
            "per_layer_config": per_layer_config,
            "attention_k_eq_v": any(get_setting(model, "attention.keys_as_values", index) for index in layer_indices),
            "num_kv_shared_layers": sum(
                get_setting(model, "attention", index) == "shared_kv" for index in layer_indices
            ),
            "use_double_wide_mlp": get_setting(model, "feedforward.hidden_dim", -1)
            != get_setting(model, "feedforward.hidden_dim"),
        }

    def _read_shared_layer(self, config: Table, layer_type: str, source_index: int) -> Table:
        return {  # A layer that names another attention part inherits none of the stack's options.
            "attention": "shared_kv",
            "attention.kv_layer": source_index,
            "attention.qk_norm": True,
            "attention.scale": 1.0,
            "attention.window": config["sliding_window"] if layer_type == SLIDING else None,
            "attention.out_bias": config["attention_bias"] or None,
            "attention.dropout": config["attention_dropout"] or None,
            "feedforward.hidden_dim": 2 * config["intermediate_size"] if config["use_double_wide_mlp"] else None,
        }


class OptionalExperts(Rule):
    """The experts beside each layer's MLP, if `enable_moe_block` is set."""

    key_table = KeyTable(
        {
            "num_experts": ("block.experts.n_experts", None),
            "top_k_experts": ("block.experts.top_k", None),
            "moe_intermediate_size": ("block.experts.expert.hidden_dim", None),
        }
    )

    def get_defaults(self) -> Table:
        return {"enable_moe_block": False} | self.key_table.get_defaults()

    def read_keys(self, config: Table) -> Table:
        if not config["enable_moe_block"]:
            return {}
        return {"block.experts": "normalized_experts", "block.experts.expert": "gated"} | self.key_table.read_keys(
            config
        )

    def write_keys(self, model: zoo.Model, layer: int | None = None) -> Table:
        return {"enable_moe_block": get_setting(model, "block.experts") is not None} | self.key_table.write_keys(model)


class Gemma4Text(LlamaBase):
    """Gemma 3 with per-layer embeddings, shared keys and values, a value norm, and wider heads in global layers."""

    architecture = "Gemma4ForCausalLM"
    example = LlamaBase.example | {
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 64,
    }
    keys = GEMMA2_KEYS | {
        "rms_norm_eps": ("norm.eps attention.value_norm.eps", 1e-6),
        "hidden_size_per_layer_input": ("block.width", 256),
    }
    defaults = GEMMA2_DEFAULTS | {
        "vocab_size": 262144,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 30,
        "vocab_size_per_layer_input": 262144,
        "use_bidirectional_attention": None,
    }
    fixed = LlamaBase.fixed | {
        "embedding.scale": True,
        "block": "per_layer",
        "attention": "value_norm",
        "attention.qk_norm": True,
        "attention.scale": 1.0,
    }
    rules = [
        *create_window_rope_rules(
            lambda config, index: True,  # derive_values always supplies layer_types.
            512,
            full=Rope(
                1e6,
                parameters={"rope_type": "proportional", FRACTION: 0.25},
                layer_type=FULL,
                base_key=None,
                scaling_key=None,
            ),
            sliding=Rope(layer_type=SLIDING, base_key=None, scaling_key=None),
        ),
        AttentionByLayer(),
        OptionalExperts(),
    ]
    tensors = Gemma3Text.tensors | {
        "decoder.layer_inputs.embedding": "embed_tokens_per_layer",
        "decoder.layer_inputs.projection": "per_layer_model_projection",
        "decoder.layer_inputs.norm.0": "per_layer_projection_norm",
        "decoder.*.block.up": "layers.*.per_layer_input_gate",
        "decoder.*.block.down": "layers.*.per_layer_projection",
        "decoder.*.norm.4": "layers.*.post_per_layer_input_norm",
        "decoder.*.norm.5": "layers.*.post_feedforward_layernorm_1",
        **EXPERT_TENSORS,
        "decoder.*.block.output_scale": "layers.*.layer_scalar",
    }
    optional = ["layers.*.self_attn.[kv]_*"]  # Released checkpoints keep unused ones in the layers that share keys.

    def derive_values(self, config: Table) -> Table:
        if config["use_bidirectional_attention"] not in (None, "vision"):
            raise zoo.ZooError(
                f"use_bidirectional_attention is {config['use_bidirectional_attention']}, which is not implemented."
            )
        return {"layer_types": _list_layer_types(config)}

    def read(self, config: Table) -> Table:
        if not config["hidden_size_per_layer_input"]:
            return {}
        row_count = config["vocab_size_per_layer_input"]
        return {
            "layer_inputs": "per_layer_embedding",
            "layer_inputs.width": config["hidden_size_per_layer_input"],
            "layer_inputs.row_count": None if row_count == config["vocab_size"] else row_count,
        }

    def write(self, model: zoo.Model) -> Table:
        return {
            "vocab_size_per_layer_input": get_setting(model, "layer_inputs.row_count") or model.variant["vocab_size"]
        }


class Gemma4(MultimodalFamily):
    """The text model of Gemma 4."""

    text_families = {"gemma4_text": Gemma4Text}
    skipped = ["*vision_tower.*", "*audio_tower.*", "*embed_vision.*", "*embed_audio.*"]
