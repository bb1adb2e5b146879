"""Tencent's dense Hunyuan models."""

from zoo_plugins.families import Rope
from zoo_plugins.families.llama import ATTENTION_BIAS_KEY, LLAMA_KEYS, LlamaBase
from zoo_plugins.families.settings import Table


class AlphaRope(Rope):
    """Rotary settings in which "dynamic" with an `alpha` means a constant increase of the base."""

    def get_parameters(self, config: Table) -> Table:
        parameters = super().get_parameters(config)
        if parameters["rope_type"] != "dynamic" or not parameters.get("alpha"):
            return parameters
        head_dim = config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]
        base = parameters["rope_theta"] * parameters["alpha"] ** (head_dim / (head_dim - 2))
        return parameters | {"rope_type": "default", "rope_theta": base}


class HunyuanDense(LlamaBase):
    """Llama with q/k norms after the rotary position."""

    architecture = "HunYuanDenseV1ForCausalLM"
    keys = LLAMA_KEYS | ATTENTION_BIAS_KEY
    defaults = {"vocab_size": 290943, "rms_norm_eps": 1e-5}
    fixed = LlamaBase.fixed | {"attention.qk_norm": "after_rotation"}
    rules = [AlphaRope()]
    harmless = ["pretraining_tp"]
    tensors = LlamaBase.tensors | {
        "decoder.*.attention.0.norm.0": "layers.*.self_attn.query_layernorm",
        "decoder.*.attention.0.norm.1": "layers.*.self_attn.key_layernorm",
    }
