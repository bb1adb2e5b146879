"""Microsoft's Phi families."""

import zoo
from zoo_plugins.families import (
    OneOf,
    Rope,
    get_setting,
)
from zoo_plugins.families.llama import (
    ACTIVATION_KEY,
    GATE_UP_TENSORS,
    LLAMA_KEYS,
    SIZE_KEYS,
    LlamaBase,
)
from zoo_plugins.families.rope import TRAINED_LENGTH
from zoo_plugins.families.settings import Table


class Phi(LlamaBase):
    """Phi-1, 1.5 and 2: parallel blocks with one LayerNorm, and rotary positions on part of each head."""

    architecture = "PhiForCausalLM"
    keys = (
        SIZE_KEYS
        | ACTIVATION_KEY
        | {
            "resid_pdrop": ("drop_rate", 0.0),
            "layer_norm_eps": ("norm.eps", 1e-5),
            "qk_layernorm": (OneOf("attention.qk_norm", {False: False, True: True}), False),
        }
    )
    defaults = {
        "vocab_size": 51200,
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "intermediate_size": 8192,
        "hidden_act": "gelu_new",
    }
    fixed = {"block": "parallel_shared", "head.bias": True}
    rules = [Rope(fraction=0.5)]
    harmless = ["embd_pdrop"]
    tensors = LlamaBase.tensors | {
        "decoder.*.attention.0.norm.0": "layers.*.self_attn.q_layernorm",
        "decoder.*.attention.0.norm.1": "layers.*.self_attn.k_layernorm",
        "decoder.*.attention.0.out": "layers.*.self_attn.dense",
        "decoder.*.feedforward.0.up": "layers.*.mlp.fc1",
        "decoder.*.feedforward.0.down": "layers.*.mlp.fc2",
        "decoder.final_norm": "final_layernorm",
    }


class Phi3Rope(Rope):
    """Rotary settings in which "su" and "yarn" are older names for LongRoPE."""

    def get_parameters(self, config: Table) -> Table:
        parameters = super().get_parameters(config)
        return parameters | {"rope_type": "longrope"} if parameters["rope_type"] in ("su", "yarn") else parameters


class Phi3(LlamaBase):
    """Phi-3, 3.5 and 4: Llama with fused projections and LongRoPE."""

    architecture = "Phi3ForCausalLM"
    keys = LLAMA_KEYS | {"resid_pdrop": ("drop_rate", 0.0), "sliding_window": ("attention.window", None)}
    defaults = {
        "vocab_size": 32064,
        "max_position_embeddings": 4096,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "rms_norm_eps": 1e-5,
        "original_max_position_embeddings": 4096,
    }
    rules = [Phi3Rope(fraction=1.0, rope_types=("default", "longrope"))]
    harmless = ["embd_pdrop"]
    tensors = LlamaBase.tensors | GATE_UP_TENSORS | {"decoder.*.attention.0.qkv": "layers.*.self_attn.qkv_proj"}

    def write(self, model: zoo.Model) -> Table:
        return {TRAINED_LENGTH: get_setting(model, "position.trained_length") or model.variant["context_length"]}
