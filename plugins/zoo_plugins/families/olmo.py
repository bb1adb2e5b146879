"""The OLMo families, and EXAONE 4, which has OLMo 2's block."""

import zoo
from zoo_plugins.families import (
    FULL,
    SLIDING,
    Rope,
    get_setting,
)
from zoo_plugins.families.experts import EXPERT_KEYS, EXPERT_TENSORS, FUSED_EXPERT_TENSORS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layer_types import create_window_rope_rules, create_window_types, select_layers
from zoo_plugins.families.layouts import Tensors
from zoo_plugins.families.llama import (
    ACTIVATION_KEY,
    ATTENTION_BIAS_KEY,
    LLAMA_KEYS,
    QK_NORM_TENSORS,
    SIZE_KEYS,
    LlamaBase,
)
from zoo_plugins.families.settings import Keys, Table

CLIP_KEY: Keys = {"clip_qkv": ("attention.clip", None)}
OUTPUT_NORM_TENSORS: Tensors = (
    LlamaBase.tensors
    | QK_NORM_TENSORS
    | {
        "decoder.*.norm.0": "layers.*.post_attention_layernorm",
        "decoder.*.norm.1": "layers.*.post_feedforward_layernorm",
    }
)


class Olmo(LlamaBase):
    """Llama with a weightless LayerNorm."""

    architecture = "OlmoForCausalLM"
    keys = SIZE_KEYS | ACTIVATION_KEY | ATTENTION_BIAS_KEY | CLIP_KEY
    defaults = {"vocab_size": 50304}
    fixed = LlamaBase.fixed | {"norm": "layernorm_weightless"}


class Olmo2(LlamaBase):
    """Norms on each sublayer's output only, and q/k norms over the whole projection."""

    architecture = "Olmo2ForCausalLM"
    keys = LLAMA_KEYS | ATTENTION_BIAS_KEY
    defaults = {"vocab_size": 50304, "rms_norm_eps": 1e-5}
    fixed = LlamaBase.fixed | {"block": "output_norm", "attention.qk_norm": "projection"}
    tensors = OUTPUT_NORM_TENSORS


class Olmo3(Olmo2):
    """OLMo 2 with three sliding-window layers to one global, each type with its own RoPE."""

    architecture = "Olmo3ForCausalLM"
    rules = create_window_rope_rules(
        lambda config, index: (index + 1) % 4 != 0,
        4096,
        full=Rope(5e5, layer_type=FULL),
        sliding=Rope(5e5, layer_type=SLIDING, base_key=None, scaling_key=None),
    )


class Olmoe(LlamaBase):
    """A Pre-LN mixture of experts with OLMo 2's q/k norms."""

    architecture = "OlmoeForCausalLM"
    example = LlamaBase.example | {"num_experts": 4, "num_experts_per_tok": 2}
    keys = EXPERT_KEYS | ATTENTION_BIAS_KEY | CLIP_KEY
    keys |= {"num_experts": ("feedforward.n_experts", 64), "norm_topk_prob": ("feedforward.normalize", False)}
    defaults = Olmo2.defaults | {
        "max_position_embeddings": 4096,
        "hidden_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "intermediate_size": 2048,
        "num_experts_per_tok": 8,
        "router_aux_loss_coef": 0.01,
    }
    fixed = LlamaBase.fixed | {"feedforward": "experts", "attention.qk_norm": "projection"}
    harmless = HARMLESS_EXPERT_KEYS
    config_aliases = {"num_local_experts": "num_experts"}
    tensors = LlamaBase.tensors | QK_NORM_TENSORS | EXPERT_TENSORS
    alternative_tensors = FUSED_EXPERT_TENSORS


def _is_exaone_layer_sliding(config: Table, index: int) -> bool:
    return config["sliding_window"] is not None and (index + 1) % config["sliding_window_pattern"] != 0


class Exaone4(LlamaBase):
    """OLMo 2's block with q/k norms on each head. With a sliding window, global layers have no position encoding."""

    architecture = "Exaone4ForCausalLM"
    defaults = {
        "vocab_size": 102400,
        "num_key_value_heads": 32,
        "intermediate_size": 16384,
        "rms_norm_eps": 1e-5,
        "sliding_window_pattern": 4,
    }
    fixed = LlamaBase.fixed | {"block": "output_norm", "attention.qk_norm": True}
    layer_types = create_window_types(_is_exaone_layer_sliding, 4096)
    rules = [Rope(), layer_types]
    tensors = OUTPUT_NORM_TENSORS

    def read(self, config: Table) -> Table:
        if config["sliding_window"] is None:
            return {}
        global_indices = [index for index, name in enumerate(self.layer_types.list_types(config)) if name == FULL]
        return select_layers(global_indices, {"position": "none"})

    def write(self, model: zoo.Model) -> Table:
        window = get_setting(model, "attention.window")
        if window is None and get_setting(model, "position") == "none":
            window = model.variant["context_length"]  # No layer uses it, but it turns the positions off.
        return {"sliding_window": window}
