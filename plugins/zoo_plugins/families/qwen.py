"""Qwen 2 and 3, with and without experts."""

import zoo
from zoo_plugins.families import (
    LayerType,
    LayerTypes,
    MultimodalFamily,
    Rope,
    get_setting,
)
from zoo_plugins.families.experts import EXPERT_KEYS, EXPERT_TENSORS, FUSED_EXPERT_TENSORS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layer_types import create_window_types
from zoo_plugins.families.layouts import Tensors, map_gated_mlp
from zoo_plugins.families.llama import (
    ATTENTION_BIAS_KEY,
    LLAMA_KEYS,
    QK_NORM_TENSORS,
    LlamaBase,
)
from zoo_plugins.families.settings import Keys, Table

QWEN_DEFAULTS: Table = {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "intermediate_size": 22016,
    "use_sliding_window": False,
}
QWEN_MOE_DEFAULTS = QWEN_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
QWEN_MOE_KEYS: Keys = {name: key for name, key in EXPERT_KEYS.items() if name != "intermediate_size"} | {
    "moe_intermediate_size": ("feedforward.expert.hidden_dim", 1408),
    "num_experts": ("feedforward.n_experts", 60),
    "norm_topk_prob": ("feedforward.normalize", False),
}
SHARED_EXPERT_TENSORS: Tensors = {
    **map_gated_mlp("decoder.*.feedforward.0.shared_expert.0", "layers.*.mlp.shared_expert"),
    "decoder.*.feedforward.0.shared_gate": "layers.*.mlp.shared_expert_gate",
}
MOE_EXAMPLE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def _derive_feedforward_type(config: Table, index: int) -> str:
    is_dense = index in (config["mlp_only_layers"] or ()) or (index + 1) % config["decoder_sparse_step"]
    return "dense" if is_dense else "sparse"


DENSE_LAYERS = LayerTypes(
    {
        "sparse": LayerType(),
        "dense": LayerType({"intermediate_size": ("feedforward.hidden_dim", 5632)}, {"feedforward": "gated"}),
    },
    _derive_feedforward_type,
    config_key=None,
    write_types=lambda names: {"mlp_only_layers": [index for index, name in enumerate(names) if name == "dense"]},
)


class QwenBase(LlamaBase):
    """The base of families in which `sliding_window` applies only with `use_sliding_window`."""

    def derive_values(self, config: Table) -> Table:
        return {} if config["use_sliding_window"] else {"sliding_window": None}

    def write(self, model: zoo.Model) -> Table:
        return {"use_sliding_window": get_setting(model, "attention.window") is not None}


class Qwen2(QwenBase):
    """Llama with biases on q, k and v, and optionally a sliding window in the upper layers."""

    architecture = "Qwen2ForCausalLM"
    defaults = QWEN_DEFAULTS | {"max_window_layers": 28}
    fixed = LlamaBase.fixed | {"qkv_bias": True}
    rules = [Rope(), create_window_types(lambda config, index: index >= config["max_window_layers"], 4096)]


class Qwen3(Qwen2):
    """Qwen2 with a norm on each query and key head instead of the biases."""

    architecture = "Qwen3ForCausalLM"
    keys = LLAMA_KEYS | ATTENTION_BIAS_KEY
    defaults = Qwen2.defaults | {"head_dim": 128}
    fixed = LlamaBase.fixed | {"attention.qk_norm": True}
    tensors = LlamaBase.tensors | QK_NORM_TENSORS


class Qwen3VLText(LlamaBase):
    """Qwen3 with no window. On text, its three-axis rotary position equals the ordinary one."""

    architecture = Qwen3.architecture
    keys = Qwen3.keys
    defaults = {
        "vocab_size": 151936,
        "max_position_embeddings": 128000,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "intermediate_size": 22016,
    }
    fixed = Qwen3.fixed
    rules = [Rope(5e5)]
    tensors = Qwen3.tensors


class Qwen3VL(MultimodalFamily):
    """The text model of Qwen3-VL."""

    text_families = {"qwen3": Qwen3VLText}
    skipped = ["model.visual.*", "visual.*"]


class Qwen2Moe(QwenBase):
    """Qwen2 with a mixture of experts and a gated shared expert."""

    architecture = "Qwen2MoeForCausalLM"
    example = LlamaBase.example | MOE_EXAMPLE | {"shared_expert_intermediate_size": 24}
    keys = QWEN_MOE_KEYS | {
        "qkv_bias": ("qkv_bias", True),
        "shared_expert_intermediate_size": ("feedforward.shared_expert.hidden_dim", 5632),
    }
    defaults = QWEN_MOE_DEFAULTS | {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "intermediate_size": 5632,
        "num_experts_per_tok": 4,
        "max_window_layers": 28,
    }
    fixed = LlamaBase.fixed | {
        "feedforward": "experts",
        "feedforward.shared_expert": "gated",
        "feedforward.gate_shared_expert": True,
    }
    rules = [
        Rope(),
        DENSE_LAYERS,
        create_window_types(lambda config, index: index % 2 == 0 and index < config["max_window_layers"], 4096),
    ]
    harmless = HARMLESS_EXPERT_KEYS
    tensors = LlamaBase.tensors | EXPERT_TENSORS | SHARED_EXPERT_TENSORS
    alternative_tensors = FUSED_EXPERT_TENSORS


class Qwen3Moe(QwenBase):
    """Qwen3 with a mixture of experts."""

    architecture = "Qwen3MoeForCausalLM"
    example = LlamaBase.example | MOE_EXAMPLE
    keys = QWEN_MOE_KEYS | ATTENTION_BIAS_KEY | {"sliding_window": ("attention.window", 4096)}
    defaults = QWEN_MOE_DEFAULTS | {
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }
    fixed = Qwen3.fixed | {"feedforward": "experts"}
    rules = [Rope(), DENSE_LAYERS]
    harmless = HARMLESS_EXPERT_KEYS
    config_aliases = {"num_local_experts": "num_experts"}
    tensors = Qwen3.tensors | EXPERT_TENSORS
    alternative_tensors = FUSED_EXPERT_TENSORS
