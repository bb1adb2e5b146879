"""GLM-4 from April 2025 on."""

from zoo_plugins.families import Rope
from zoo_plugins.families.llama import GATE_UP_TENSORS, LLAMA_KEYS, LlamaBase


class Glm4(LlamaBase):
    """Sandwich norms, and interleaved rotary pairs on half of each head."""

    architecture = "Glm4ForCausalLM"
    keys = LLAMA_KEYS | {"attention_bias": ("qkv_bias", True)}
    defaults = {
        "vocab_size": 151552,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "intermediate_size": 13696,
        "rms_norm_eps": 1.5625e-7,
    }
    fixed = LlamaBase.fixed | {"block": "sandwich"}
    rules = [Rope(fraction=0.5, layout="interleaved")]
    tensors = (
        LlamaBase.tensors
        | GATE_UP_TENSORS
        | {
            "decoder.*.norm.2": "layers.*.post_self_attn_layernorm",
            "decoder.*.norm.3": "layers.*.post_mlp_layernorm",
        }
    )
