"""DeepSeek-V3, which has multi-head latent attention and a mixture of experts."""

import math

import zoo
from zoo_plugins.families import Nullable, OneOf, Rope, Rule, get_setting
from zoo_plugins.families.experts import EXPERT_TENSORS, FUSED_EXPERT_TENSORS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layouts import map_gated_mlp
from zoo_plugins.families.llama import LLAMA_KEYS, LlamaBase
from zoo_plugins.families.settings import Keys, Table
from zoo_plugins.hybrid_families.layer_types import create_leading_dense_types

GROUPED_ROUTER_KEYS: Keys = {
    "n_routed_experts": ("feedforward.n_experts", 8),
    "num_experts_per_tok": ("feedforward.top_k", 2),
    "n_group": ("feedforward.n_groups", 1),
    "topk_group": ("feedforward.top_groups", 1),
    "norm_topk_prob": ("feedforward.normalize", True),
    "routed_scaling_factor": ("feedforward.multiplier", 1.0),
}
LATENT_ATTENTION_KEYS: Keys = {
    "qk_rope_head_dim": ("head_dim", 64),
    "qk_nope_head_dim": ("attention.content_dim", 128),
    "v_head_dim": ("attention.value_dim", 128),
    "kv_lora_rank": ("attention.latent_dim", 512),
    "q_lora_rank": (Nullable("attention.query_latent_dim"), 1536),
    "attention_bias": ("qkv_bias", False),
    "rope_interleave": (OneOf("position.layout", {True: "interleaved", False: "halves"}), True),
}


class ScaledRope(Rope):
    """Rotary settings whose `mscale_all_dim` also multiplies attention scores by (1 + 0.1·mscale·ln factor)²."""

    def read_keys(self, config: Table) -> Table:
        table = super().read_keys(config)
        parameters = self.get_parameters(config)
        if parameters["rope_type"] != "default" and parameters.get("mscale_all_dim"):
            amplitude = 1 + 0.1 * parameters["mscale_all_dim"] * math.log(max(parameters["factor"], 1))
            table["attention.scale"] = amplitude**2 * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"]) ** -0.5
        return table

    def write_keys(self, model: zoo.Model, layer: int | None = None) -> Table:
        config = super().write_keys(model, layer)
        factor = config.get("rope_parameters", {}).get("factor", 1)
        content_dim = get_setting(model, "attention.content_dim")
        if factor > 1 and content_dim is not None:
            key_dim = content_dim + get_setting(model, "head_dim")
            amplitude = math.sqrt(get_setting(model, "attention.scale") * key_dim**0.5)
            mscale = {"mscale_all_dim": round((amplitude - 1) / (0.1 * math.log(factor)), 10)}
            config |= {name: config[name] | mscale for name in ("rope_parameters", "rope_scaling")}
        return config


class DeepseekV3(LlamaBase):
    """DeepSeek-V3 and R1, and the models that reuse their architecture, such as Moonlight."""

    architecture = "DeepseekV3ForCausalLM"
    example = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48}
    example |= {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 20}
    example |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 10, "v_head_dim": 6, "first_k_dense_replace": 1}
    example |= {"n_routed_experts": 6, "num_experts_per_tok": 2, "n_group": 3, "topk_group": 2}
    example |= {"moe_intermediate_size": 16}
    keys = {
        n: key for n, key in LLAMA_KEYS.items() if n not in ("num_key_value_heads", "head_dim", "intermediate_size")
    }
    keys |= LATENT_ATTENTION_KEYS | GROUPED_ROUTER_KEYS
    keys |= {"moe_intermediate_size": ("feedforward.expert.hidden_dim", 2048)}
    defaults = {"vocab_size": 129280, "max_position_embeddings": 4096, "hidden_size": 7168, "num_hidden_layers": 61}
    defaults |= {"num_attention_heads": 128, "intermediate_size": 18432, "first_k_dense_replace": 3}
    defaults |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    defaults |= {"routed_scaling_factor": 2.5, "n_shared_experts": 1}
    fixed = LlamaBase.fixed | {"attention": "mla", "feedforward": "sigmoid_experts"}
    rules: list[Rule] = [ScaledRope(), create_leading_dense_types("first_k_dense_replace")]
    harmless = [*HARMLESS_EXPERT_KEYS, "num_key_value_heads", "num_mtp_layers", "pretraining_tp"]
    config_aliases = {"num_local_experts": "n_routed_experts"}
    tensors = LlamaBase.tensors | EXPERT_TENSORS
    tensors |= {
        "decoder.*.attention.0.q_down": "layers.*.self_attn.q_a_proj",
        "decoder.*.attention.0.q_norm": "layers.*.self_attn.q_a_layernorm",
        "decoder.*.attention.0.q_up": "layers.*.self_attn.q_b_proj",
        "decoder.*.attention.0.q": "layers.*.self_attn.q_proj",
        "decoder.*.attention.0.kv_down": "layers.*.self_attn.kv_a_proj_with_mqa",
        "decoder.*.attention.0.kv_norm": "layers.*.self_attn.kv_a_layernorm",
        "decoder.*.attention.0.kv_up": "layers.*.self_attn.kv_b_proj.weight",
        "decoder.*.feedforward.0.selection_bias": "layers.*.mlp.gate.e_score_correction_bias",
        **map_gated_mlp("decoder.*.feedforward.0.shared_expert.0", "layers.*.mlp.shared_experts"),
    }
    alternative_tensors = FUSED_EXPERT_TENSORS

    def read(self, config: Table) -> Table:
        # The multi-token prediction module is stored as one more layer.
        self.skipped = [f"*layers.{config['num_hidden_layers']}.*"]
        shared_dim = config["n_shared_experts"] * config["moe_intermediate_size"]
        if not shared_dim:
            self.optional = [*self.optional, "*.shared_experts.*"]  # transformers saves them as empty tensors.
            return {}
        return {"feedforward.shared_expert": "gated", "feedforward.shared_expert.hidden_dim": shared_dim}

    def write(self, model: zoo.Model) -> Table:
        shared_dim = get_setting(model, "feedforward.shared_expert.hidden_dim") or 0
        expert_dim = get_setting(model, "feedforward.expert.hidden_dim") or 1
        return {"num_key_value_heads": get_setting(model, "n_heads"), "n_shared_experts": shared_dim // expert_dim}
