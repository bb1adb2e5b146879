"""OpenAI's gpt-oss."""

from zoo_plugins.families import Fused, Rope
from zoo_plugins.families.experts import EXPERT_KEYS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layer_types import create_window_types
from zoo_plugins.families.llama import ATTENTION_BIAS_KEY, LlamaBase
from zoo_plugins.families.rope import TRAINED_LENGTH

EXPERT = "decoder.*.feedforward.0.expert.*"
GATE_UP = "layers.*.mlp.experts.gate_up_proj"
DOWN = "layers.*.mlp.experts.down_proj"


class GptOss(LlamaBase):
    """Attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

    architecture = "GptOssForCausalLM"
    example = LlamaBase.example | {"num_local_experts": 5}
    keys = {name: key for name, key in EXPERT_KEYS.items() if name != "hidden_act"} | ATTENTION_BIAS_KEY
    keys |= {
        "num_local_experts": ("feedforward.n_experts", 128),
        "swiglu_alpha": ("feedforward.expert.alpha", 1.702),
        "swiglu_limit": ("feedforward.expert.limit", 7.0),
    }
    defaults = {
        "vocab_size": 201088,
        "max_position_embeddings": 131072,
        "hidden_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "intermediate_size": 2880,
        "rms_norm_eps": 1e-5,
        "num_experts_per_tok": 4,
        "attention_bias": True,
    }
    fixed = {
        "norm": "rmsnorm",
        "attention": "sink",
        "feedforward": "experts",
        "feedforward.expert": "clamped_swiglu",
        "feedforward.router_bias": True,
    }
    rules = [
        Rope(150000.0, parameters={"rope_type": "yarn", "factor": 32.0, "truncate": False, TRAINED_LENGTH: 4096}),
        create_window_types(lambda config, index: index % 2 == 0, 128),
    ]
    harmless = [*HARMLESS_EXPERT_KEYS, "hidden_act"]  # The experts' activation is fixed.
    config_aliases = {"num_experts": "num_local_experts"}
    tensors = LlamaBase.tensors | {
        "decoder.*.attention.0.sinks": "layers.*.self_attn.sinks",
        "decoder.*.feedforward.0.router": "layers.*.mlp.router",
        f"{EXPERT}.gate.weight": Fused(GATE_UP, 0, 2, interleave="row", stacked=True, transposed=True),
        f"{EXPERT}.up.weight": Fused(GATE_UP, 1, 2, interleave="row", stacked=True, transposed=True),
        f"{EXPERT}.down.weight": Fused(DOWN, stacked=True, transposed=True),
        f"{EXPERT}.gate.bias": Fused(f"{GATE_UP}_bias", 0, 2, interleave="row", stacked=True),
        f"{EXPERT}.up.bias": Fused(f"{GATE_UP}_bias", 1, 2, interleave="row", stacked=True),
        f"{EXPERT}.down.bias": Fused(f"{DOWN}_bias", stacked=True),
    }
