"""Falcon-H1, which runs Mamba-2 and attention side by side in every block."""

import zoo
from zoo_plugins.families import ACTIVATIONS, Converted, OneOf, get_setting
from zoo_plugins.families.layouts import map_gated_mlp
from zoo_plugins.families.llama import BIAS_KEYS, LLAMA_KEYS, LlamaBase
from zoo_plugins.families.settings import Table
from zoo_plugins.hybrid_families.mamba2 import map_mamba_keys, map_mamba_tensors


class FalconH1(LlamaBase):
    """Falcon-H1, with its µP multipliers on the inputs and outputs of most projections."""

    architecture = "FalconH1ForCausalLM"
    example = LlamaBase.example | {"mamba_d_ssm": 24, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_n_groups": 2}
    keys = LLAMA_KEYS | BIAS_KEYS | map_mamba_keys("block.mixer")
    keys |= {
        "hidden_act": (OneOf("activation block.mixer.conv_activation", ACTIVATIONS), "silu"),
        "rms_norm_eps": ("norm.eps block.mixer.eps", 1e-5),
        "projectors_bias": ("block.mixer.out_bias", False),
        "embedding_multiplier": ("embedding.multiplier", 1.0),
        "lm_head_multiplier": ("head.multiplier", 1.0),
        "attention_in_multiplier": ("block.attention_input_multiplier", 1.0),
        "attention_out_multiplier": ("block.attention_multiplier", 1.0),
        "ssm_in_multiplier": ("block.mixer.input_multiplier", 1.0),
        "ssm_out_multiplier": ("block.mixer_multiplier", 1.0),
        "ssm_multipliers": (Converted("block.mixer.projection_multipliers", lambda values: values, list), None),
    }
    defaults = {"vocab_size": 128000, "max_position_embeddings": 8192, "num_key_value_heads": 8}
    defaults |= {"intermediate_size": 14336, "key_multiplier": 1.0, "mlp_multipliers": None}
    defaults |= {"mamba_d_ssm": 1024, "mamba_expand": 2, "mamba_rms_norm": False, "mamba_norm_before_gate": True}
    fixed = LlamaBase.fixed | {"block": "parallel_mixers", "block.mixer": "mamba2", "feedforward": "gated_scaled"}
    harmless = ["layer_types", "mamba_chunk_size", "num_logits_to_keep"]
    tensors = LlamaBase.tensors | {
        **map_mamba_tensors("decoder.*.mixer.0", "layers.*.mamba"),
        "decoder.*.norm.1": "layers.*.pre_ff_layernorm",
        **map_gated_mlp("decoder.*.feedforward.0", "layers.*.feed_forward"),
        "decoder.final_norm": "final_layernorm",
    }

    def derive_values(self, config: Table) -> Table:
        mamba_width = config["mamba_d_ssm"] or config["mamba_expand"] * config["hidden_size"]
        return {
            "mamba_d_head": mamba_width // config["mamba_n_heads"],
            "head_dim": config["head_dim"] or config["hidden_size"] // config["num_attention_heads"],
        }

    def read(self, config: Table) -> Table:
        gate_multiplier, output_multiplier = config["mlp_multipliers"] or (1.0, 1.0)
        norm_order = "before_gate" if config["mamba_norm_before_gate"] else "after_gate"
        return {
            "attention.scale": config["key_multiplier"] * config["head_dim"] ** -0.5,
            "block.mixer.output_norm": norm_order if config["mamba_rms_norm"] else "none",
            "feedforward.gate_multiplier": gate_multiplier,
            "feedforward.output_multiplier": output_multiplier,
        }

    def write(self, model: zoo.Model) -> Table:
        output_norm = get_setting(model, "block.mixer.output_norm")
        if output_norm is None or get_setting(model, "attention.scale") is None:
            raise zoo.ZooError("this model type requires blocks that run attention and Mamba-2 side by side.")
        mamba_head_count = get_setting(model, "block.mixer.n_ssm_heads")
        return {
            "key_multiplier": get_setting(model, "attention.scale") / get_setting(model, "head_dim") ** -0.5,
            "mamba_d_ssm": mamba_head_count * get_setting(model, "block.mixer.ssm_head_dim"),
            "mamba_rms_norm": output_norm != "none",
            "mamba_norm_before_gate": output_norm == "before_gate",
            "mlp_multipliers": [get_setting(model, f"feedforward.{name}_multiplier") for name in ("gate", "output")],
        }
