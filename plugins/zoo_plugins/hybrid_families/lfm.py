"""Liquid AI's families, which have a gated short convolution in place of attention in most layers."""

import math

import zoo
from zoo_plugins.families import FULL, SLIDING, ByPart, LayerType, OneOf, Rope, get_setting
from zoo_plugins.families.experts import HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layouts import Tensors, join_projections, map_gated_mlp, map_stacked_experts
from zoo_plugins.families.llama import ATTENTION_BIAS_KEY, QK_NORM_TENSORS, SIZE_KEYS, LlamaBase
from zoo_plugins.families.settings import Keys, Table
from zoo_plugins.hybrid_families.layer_types import CONV, MixerLayerTypes, create_leading_dense_types

LFM_KEYS: Keys = {name: key for name, key in SIZE_KEYS.items() if name != "attention_dropout"}
LFM_KEYS |= {"norm_eps": ("norm.eps", 1e-5)}
LFM_DEFAULTS: Table = {
    "vocab_size": 65536,
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
CONV_LAYER = LayerType(
    {"conv_L_cache": ("attention.kernel_size", 3), "conv_bias": ("attention.conv_bias", False)},
    {"attention": "short_conv"},
)
LFM_TENSORS: Tensors = {
    "embedding": "embed_tokens",
    "decoder.*.norm.0": "layers.*.operator_norm",
    "decoder.*.attention.0.qkv": join_projections("layers.*.self_attn"),
    "decoder.*.attention.0.norm.0": "layers.*.self_attn.q_layernorm",
    "decoder.*.attention.0.norm.1": "layers.*.self_attn.k_layernorm",
    "decoder.*.attention.0.in_proj": "layers.*.conv.in_proj",
    "decoder.*.attention.0.conv": "layers.*.conv.conv",
    "decoder.*.attention.0.out": ByPart(multi_head="layers.*.self_attn.out_proj", short_conv="layers.*.conv.out_proj"),
    "decoder.*.norm.1": "layers.*.ffn_norm",
    **map_gated_mlp("decoder.*.feedforward.0", "layers.*.feed_forward", "w1 w3 w2"),
    "decoder.final_norm": "embedding_norm",
}


def _derive_lfm2_type(config: Table, index: int) -> str:
    attention_indices = config.get("full_attn_idxs")
    return FULL if attention_indices is None or index in attention_indices else CONV


class LFM2(LlamaBase):
    """LFM2 and LFM2.5."""

    architecture = "Lfm2ForCausalLM"
    example = LlamaBase.example | {"layer_types": [CONV, FULL], "block_multiple_of": 12}
    keys = LFM_KEYS
    defaults = LFM_DEFAULTS | {
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "full_attn_idxs": None,
    }
    fixed = LlamaBase.fixed | {"activation": "silu", "attention.qk_norm": True}
    rules = [Rope(1e6), MixerLayerTypes({FULL: LayerType(), CONV: CONV_LAYER}, _derive_lfm2_type)]
    config_aliases = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}
    tensors = LFM_TENSORS

    def derive_values(self, config: Table) -> Table:
        if not config["block_auto_adjust_ff_dim"]:
            return {}
        hidden_dim = int(2 * config["intermediate_size"] / 3)
        if config["block_ffn_dim_multiplier"] is not None:
            hidden_dim = int(config["block_ffn_dim_multiplier"] * hidden_dim)
            hidden_dim = config["block_multiple_of"] * math.ceil(hidden_dim / config["block_multiple_of"])
        return {"intermediate_size": hidden_dim}

    def write(self, model: zoo.Model) -> Table:
        return {"block_auto_adjust_ff_dim": False}


class LFM2Moe(LlamaBase):
    """LFM2 with sigmoid-routed experts after the first `num_dense_layers` layers."""

    architecture = "Lfm2MoeForCausalLM"
    example = LlamaBase.example | {"layer_types": [CONV, FULL], "num_dense_layers": 1}
    example |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    keys = {name: key for name, key in LFM_KEYS.items() if name != "intermediate_size"} | {
        "moe_intermediate_size": ("feedforward.expert.hidden_dim", 1792),
        "num_experts": ("feedforward.n_experts", 32),
        "num_experts_per_tok": ("feedforward.top_k", 4),
        "norm_topk_prob": ("feedforward.normalize", True),
        "routed_scaling_factor": ("feedforward.multiplier", 1.0),
        "use_expert_bias": ("feedforward.selection_bias", True),
    }
    defaults = LFM_DEFAULTS | {"hidden_size": 2048, "intermediate_size": 7168, "num_dense_layers": 2}
    fixed = LFM2.fixed | {"feedforward": "sigmoid_experts"}
    rules = [*LFM2.rules, create_leading_dense_types("num_dense_layers")]
    harmless = HARMLESS_EXPERT_KEYS
    config_aliases = {"tie_embedding": "tie_word_embeddings"}
    tensors = LFM_TENSORS | {
        "decoder.*.feedforward.0.router": "layers.*.feed_forward.gate",
        "decoder.*.feedforward.0.selection_bias": "layers.*.feed_forward.expert_bias",
        **map_gated_mlp("decoder.*.feedforward.0.expert.*", "layers.*.feed_forward.experts.*", "w1 w3 w2"),
    }
    alternative_tensors = map_stacked_experts(
        "layers.*.feed_forward.experts.gate_up_proj", "layers.*.feed_forward.experts.down_proj"
    )


LFM3_FULL_ROPE = Rope(1e6, parameters={"rope_type": "proportional", "partial_rotary_factor": 0.5}, layer_type=FULL)
LFM3_SLIDING_ROPE = Rope(1e6, parameters={"rope_theta": 1e4}, layer_type=SLIDING)
LFM3_SLIDING_LAYER = LayerType({"sliding_window": ("attention.window", 256)}, rules=[LFM3_SLIDING_ROPE])


def _derive_lfm3_type(config: Table, index: int) -> str:
    if index % 4 == 2:
        return FULL
    return SLIDING if index % 4 == 0 and index > 0 else CONV


class LFM3(LlamaBase):
    """LFM3: convolutions, sliding-window and full attention with a gate for each head, and sandwich norms."""

    architecture = "Lfm3ForCausalLM"
    example = LlamaBase.example | {"num_hidden_layers": 5, "sliding_window": 4}
    keys = SIZE_KEYS | LFM_KEYS | ATTENTION_BIAS_KEY
    keys |= {"use_sandwich_norm": (OneOf("block", {True: "sandwich", False: "pre_ln"}), True)}
    defaults = LFM_DEFAULTS | {
        "vocab_size": 128000,
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 7680,
        "conv_L_cache": 7,
        "use_attention_gate": True,
    }
    fixed = LFM2.fixed
    rules = [
        LFM3_FULL_ROPE,
        MixerLayerTypes({FULL: LayerType(), SLIDING: LFM3_SLIDING_LAYER, CONV: CONV_LAYER}, _derive_lfm3_type),
    ]
    config_aliases = {"rms_norm_eps": "norm_eps"}
    tensors = LFM_TENSORS | QK_NORM_TENSORS
    tensors |= {
        "decoder.*.attention.0.gate": "layers.*.self_attn.gate_proj",
        "decoder.*.attention.0.out": ByPart(
            multi_head="layers.*.self_attn.o_proj",
            output_gated="layers.*.self_attn.o_proj",
            short_conv="layers.*.conv.out_proj",
        ),
        "decoder.*.norm.2": "layers.*.post_operator_norm",
        "decoder.*.norm.3": "layers.*.post_ffn_norm",
    }
    renamed = {r"self_attn\.g_proj\.": "self_attn.gate_proj."}

    def read(self, config: Table) -> Table:
        return {"attention": "output_gated", "attention.gate": "head"} if config["use_attention_gate"] else {}

    def write(self, model: zoo.Model) -> Table:
        return {"use_attention_gate": get_setting(model, "attention.gate") is not None}
