"""Gemma 1, 2 and 3."""

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    FULL,
    SLIDING,
    Converted,
    MultimodalFamily,
    Nullable,
    OneOf,
    Rope,
)
from zoo_plugins.families.layer_types import (
    create_window_rope_rules,
    create_window_types,
)
from zoo_plugins.families.llama import (
    ATTENTION_BIAS_KEY,
    LLAMA_KEYS,
    QK_NORM_TENSORS,
    SIZE_KEYS,
    LlamaBase,
    check_divisible_width,
)
from zoo_plugins.families.settings import Keys, Table

# Export writes the first name of each activation, and Gemma's configs use this one.
GEMMA_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh"} | ACTIVATIONS
GEMMA2_DEFAULTS = {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "intermediate_size": 9216,
    "tie_word_embeddings": True,
}
GEMMA2_KEYS: Keys = (
    SIZE_KEYS
    | ATTENTION_BIAS_KEY
    | {
        "rms_norm_eps": ("norm.eps", 1e-6),
        "hidden_activation": (OneOf("activation", GEMMA_ACTIVATIONS), "gelu_pytorch_tanh"),
        "final_logit_softcapping": (Nullable("head.softcap"), None),
    }
)
QUERY_SCALE_KEY: Keys = {
    "query_pre_attn_scalar": (
        Converted("attention.scale", lambda scalar: scalar**-0.5, lambda scale: round(scale**-2)),
        256,
    )
}


class Gemma(LlamaBase):
    """Llama with scaled embeddings and norms that store an offset. Its "gelu" is the tanh approximation."""

    architecture = "GemmaForCausalLM"
    keys = LLAMA_KEYS | ATTENTION_BIAS_KEY
    keys |= {"hidden_act": (OneOf("activation", GEMMA_ACTIVATIONS | {"gelu": "gelu_tanh"}), "gelu_pytorch_tanh")}
    defaults = {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "hidden_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 256,
        "intermediate_size": 24576,
        "tie_word_embeddings": True,
    }
    fixed = LlamaBase.fixed | {"norm": "rmsnorm_offset", "embedding.scale": True}
    requires = {"use_bidirectional_attention": False}


class Gemma2(Gemma):
    """Gemma with sandwich norms, soft-capped scores and logits, and a sliding window in every other layer."""

    architecture = "Gemma2ForCausalLM"
    keys = GEMMA2_KEYS | QUERY_SCALE_KEY | {"attn_logit_softcapping": (Nullable("attention.softcap"), 50.0)}
    defaults = GEMMA2_DEFAULTS | {"final_logit_softcapping": 30.0}
    fixed = Gemma.fixed | {"block": "sandwich"}
    rules = [Rope(), create_window_types(lambda config, index: index % 2 == 0, 4096)]
    tensors = LlamaBase.tensors | {
        "decoder.*.norm.1": "layers.*.pre_feedforward_layernorm",
        "decoder.*.norm.2": "layers.*.post_attention_layernorm",
        "decoder.*.norm.3": "layers.*.post_feedforward_layernorm",
    }

    def write(self, model: zoo.Model) -> Table:
        check_divisible_width(model)
        return {}


class Gemma3Text(Gemma2):
    """Gemma 2 with q/k norms instead of capped scores, and five local layers to one global, each with its own RoPE."""

    architecture = "Gemma3ForCausalLM"
    keys = GEMMA2_KEYS | QUERY_SCALE_KEY
    defaults = GEMMA2_DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
    fixed = Gemma2.fixed | {"attention.qk_norm": True}
    rules = create_window_rope_rules(
        lambda config, index: (index + 1) % config["sliding_window_pattern"] != 0,
        4096,
        full=Rope(1e6, layer_type=FULL),
        sliding=Rope(layer_type=SLIDING, base_key="rope_local_base_freq", scaling_key=None),
    )
    harmless = ["attn_logit_softcapping"]  # Gemma 3's attention never applies it.
    tensors = Gemma2.tensors | QK_NORM_TENSORS


class Gemma3(MultimodalFamily):
    """The text model of Gemma 3 4B and larger."""

    text_families = {"gemma3_text": Gemma3Text}
    text_overrides = {"final_logit_softcapping": None}
    skipped = ["*vision_tower.*", "*multi_modal_projector.*"]
