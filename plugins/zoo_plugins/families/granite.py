"""IBM's Granite families, which are Llama with four multipliers."""

import zoo
from zoo_plugins.families import (
    Converted,
    Rope,
    get_setting,
)
from zoo_plugins.families.experts import EXPERT_KEYS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layer_types import create_window_types, select_layers
from zoo_plugins.families.layouts import Tensors, map_stacked_experts
from zoo_plugins.families.llama import (
    ATTENTION_BIAS_KEY,
    BIAS_KEYS,
    LLAMA_KEYS,
    LlamaBase,
)
from zoo_plugins.families.settings import Keys, Table, list_layer_indices

MULTIPLIER_KEYS: Keys = {
    "embedding_multiplier": ("embedding.multiplier", 1.0),
    "residual_multiplier": ("block.residual_multiplier", 1.0),
    "attention_multiplier": ("attention.scale", 1.0),
    "logits_scaling": (Converted("head.multiplier", lambda divisor: 1 / divisor, lambda factor: 1 / factor), 1.0),
}
GRANITE_EXPERT_TENSORS: Tensors = {
    "decoder.*.feedforward.0.router": "layers.*.block_sparse_moe.router.layer",
    **map_stacked_experts(
        "layers.*.block_sparse_moe.input_linear.weight", "layers.*.block_sparse_moe.output_linear.weight"
    ),
}
GRANITE_FUSED_EXPERT_TENSORS: Tensors = {
    "decoder.*.feedforward.0.router": "layers.*.block_sparse_moe.router",
    **map_stacked_experts(
        "layers.*.block_sparse_moe.experts.gate_up_proj", "layers.*.block_sparse_moe.experts.down_proj"
    ),
}


class Granite(LlamaBase):
    """Granite 3 and 4.1."""

    architecture = "GraniteForCausalLM"
    keys = LLAMA_KEYS | BIAS_KEYS | MULTIPLIER_KEYS


class GraniteMoe(LlamaBase):
    """Granite with a mixture of experts."""

    architecture = "GraniteMoeForCausalLM"
    keys = EXPERT_KEYS | ATTENTION_BIAS_KEY | MULTIPLIER_KEYS | {"num_local_experts": ("feedforward.n_experts", 8)}
    fixed = LlamaBase.fixed | {"feedforward": "experts"}
    harmless = HARMLESS_EXPERT_KEYS
    tensors = LlamaBase.tensors | GRANITE_EXPERT_TENSORS
    alternative_tensors = GRANITE_FUSED_EXPERT_TENSORS


class GraniteSWA(Granite):
    """Granite with attention sinks, sliding windows, and a rotary base for each layer, in which 0 means none."""

    architecture = "GraniteSWAForCausalLM"
    defaults = {
        "vocab_size": 100352,
        "max_position_embeddings": 8192,
        "hidden_size": 2560,
        "num_hidden_layers": 24,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "intermediate_size": 8192,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "layer_rope_theta": None,
    }
    fixed = LlamaBase.fixed | {"attention": "sink"}
    rules = [Rope(), create_window_types(lambda config, index: index % 4 != 0, 128)]
    tensors = LlamaBase.tensors | {"decoder.*.attention.0.sinks": "layers.*.self_attn.sinks"}

    def read(self, config: Table) -> Table:
        table: Table = {}
        for index, base in enumerate(config["layer_rope_theta"] or ()):
            table |= select_layers([index], {"position.base": float(base)} if base else {"position": "none"})
        return table

    def write(self, model: zoo.Model) -> Table:
        bases = [get_setting(model, "position.base", index) for index in list_layer_indices(model)]
        return {"layer_rope_theta": [base or 0.0 for base in bases]}
