"""Stability AI's StableLM 2 and 3B."""

import zoo
from zoo_plugins.families import (
    Layout,
    OneOf,
    Rope,
    TensorSite,
)
from zoo_plugins.families.llama import (
    ACTIVATION_KEY,
    SIZE_KEYS,
    LlamaBase,
)


class PerHeadNorms(Layout):
    """One norm for each query head, then one for each key head."""

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        norm_index = site.indices[1]
        query_head_count = site.parts[1].n_heads
        if norm_index < query_head_count:
            return zoo.Stored([site.format_name(f"{self.name}.q_layernorm.norms.{norm_index}")])
        return zoo.Stored([site.format_name(f"{self.name}.k_layernorm.norms.{norm_index - query_head_count}")])


class StableLM(LlamaBase):
    """Llama with LayerNorm and partial rotary, and optionally parallel blocks and a norm for each head."""

    architecture = "StableLmForCausalLM"
    keys = {name: key for name, key in SIZE_KEYS.items() if name != "head_dim"} | ACTIVATION_KEY
    keys |= {
        "layer_norm_eps": ("norm.eps", 1e-5),
        "hidden_dropout": ("drop_rate", 0.0),
        "use_qkv_bias": ("qkv_bias", False),
        "qk_layernorm": (OneOf("attention.qk_norm", {False: False, True: "per_head"}), False),
        "use_parallel_residual": (OneOf("block", {False: "pre_ln", True: "parallel_shared"}), False),
    }
    defaults = {
        "vocab_size": 50304,
        "max_position_embeddings": 4096,
        "hidden_size": 2560,
        "num_key_value_heads": 32,
        "intermediate_size": 6912,
    }
    fixed = {"feedforward": "gated", "feedforward.linear_bias": False, "attention.out_bias": False}
    rules = [Rope(fraction=0.25)]
    tensors = LlamaBase.tensors | {"decoder.*.attention.0.norm.*": PerHeadNorms("layers.*.self_attn")}
