"""One table for each llama.cpp architecture that is imported and exported."""

from typing import Any

from zoo_plugins.gguf.architecture import Architecture, Metadata, TensorTable
from zoo_plugins.gguf.conversions import (
    DEPTHWISE_KERNEL,
    INTERLEAVED_ROPE,
    NEGATIVE_EXPONENT,
    QKV_BY_HEAD,
    TRANSPOSED,
    UNIT_OFFSET,
    Config,
    create_query_scale_conversion,
    create_value_head_conversion,
    get_head_dim,
)

WINDOW_KEY = "attention.sliding_window"
WINDOW_PATTERN_KEY = "attention.sliding_window_pattern"
ZERO_BLOCK_KEY = "gpt_zoo.has_zero_block"
KV_HEADS_KEY = "attention.head_count_kv"
SIZE_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
LLAMA_KEYS = SIZE_KEYS | {"num_key_value_heads": KV_HEADS_KEY, "rms_norm_eps": "attention.layer_norm_rms_epsilon"}
LLAMA_TENSORS: TensorTable = {
    "embed_tokens": "token_embd",
    "layers.*.input_layernorm": "blk.*.attn_norm",
    "layers.*.self_attn.q_proj": "blk.*.attn_q",
    "layers.*.self_attn.k_proj": "blk.*.attn_k",
    "layers.*.self_attn.v_proj": "blk.*.attn_v",
    "layers.*.self_attn.o_proj": "blk.*.attn_output",
    "layers.*.post_attention_layernorm": "blk.*.ffn_norm",
    "layers.*.mlp.gate_proj": "blk.*.ffn_gate",
    "layers.*.mlp.up_proj": "blk.*.ffn_up",
    "layers.*.mlp.down_proj": "blk.*.ffn_down",
    "norm": "output_norm",
    "lm_head": "output",
}
OFFSET_NORM_TENSORS: TensorTable = {
    "layers.*.input_layernorm": ("blk.*.attn_norm", UNIT_OFFSET),
    "layers.*.post_attention_layernorm": ("blk.*.post_attention_norm", UNIT_OFFSET),
    "layers.*.pre_feedforward_layernorm": ("blk.*.ffn_norm", UNIT_OFFSET),
    "layers.*.post_feedforward_layernorm": ("blk.*.post_ffw_norm", UNIT_OFFSET),
    "layers.*.self_attn.q_norm": ("blk.*.attn_q_norm", UNIT_OFFSET),
    "layers.*.self_attn.k_norm": ("blk.*.attn_k_norm", UNIT_OFFSET),
    "norm": ("output_norm", UNIT_OFFSET),
}


def has_effective_window(config: Config) -> bool:
    """Return whether the sliding window is shorter than the context."""
    window = config.get("sliding_window")
    return window is not None and window < config["max_position_embeddings"]


def find_full_attention_period(config: Config) -> int:
    """Return the n for which every n-th layer has full attention, judging by the first such layer."""
    return [*config["layer_types"], "full_attention"].index("full_attention") + 1


def list_layer_types(config: Config, period: int, other_type: str) -> list[str]:
    """Return `layer_types` with full attention in every `period`-th layer. A period of 0 means in none."""
    layer_numbers = range(1, config["num_hidden_layers"] + 1)
    return ["full_attention" if period and number % period == 0 else other_type for number in layer_numbers]


class GPT2(Architecture):
    name = model_type = "gpt2"
    keys = {
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_layer": "block_count",
        "n_inner": "feed_forward_length",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    }
    tensors = {
        "wte": "token_embd",
        "wpe": "position_embd",
        "h.*.ln_1": "blk.*.attn_norm",
        "h.*.attn.c_attn": ("blk.*.attn_qkv", TRANSPOSED),
        "h.*.attn.c_proj": ("blk.*.attn_output", TRANSPOSED),
        "h.*.ln_2": "blk.*.ffn_norm",
        "h.*.mlp.c_fc": ("blk.*.ffn_up", TRANSPOSED),
        "h.*.mlp.c_proj": ("blk.*.ffn_down", TRANSPOSED),
        "ln_f": "output_norm",
        "lm_head": "output",
    }
    activation_key = "activation_function"
    activations = ("gelu_new", "gelu")
    rope_scalings = None


class GPTNeoX(Architecture):
    name = "gptneox"
    model_type = "gpt_neox"
    keys = SIZE_KEYS | {
        "layer_norm_eps": "attention.layer_norm_epsilon",
        "use_parallel_residual": "use_parallel_residual",
    }
    tensors = {
        "embed_in": "token_embd",
        "layers.*.input_layernorm": "blk.*.attn_norm",
        "layers.*.attention.query_key_value": ("blk.*.attn_qkv", QKV_BY_HEAD),
        "layers.*.attention.dense": "blk.*.attn_output",
        "layers.*.post_attention_layernorm": "blk.*.ffn_norm",
        "layers.*.mlp.dense_h_to_4h": "blk.*.ffn_up",
        "layers.*.mlp.dense_4h_to_h": "blk.*.ffn_down",
        "final_layer_norm": "output_norm",
        "embed_out": "output",
        "lm_head": "output",
    }
    activations = ("gelu", "gelu_new")
    has_free_head_dim = False
    supports_tied_head = False

    def pop_config(self, metadata: Metadata) -> Config:
        config = super().pop_config(metadata)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config


class Llama(Architecture):
    name = model_type = "llama"
    keys = LLAMA_KEYS
    tensors = LLAMA_TENSORS | {
        "layers.*.self_attn.q_proj": ("blk.*.attn_q", INTERLEAVED_ROPE),
        "layers.*.self_attn.k_proj": ("blk.*.attn_k", INTERLEAVED_ROPE),
    }
    bias_keys = {"attention_bias": "attn_q.bias", "mlp_bias": "ffn_up.bias"}
    rope_scalings: tuple[str, ...] = ("linear", "yarn", "llama3")

    def can_read(self, metadata: Metadata) -> bool:
        return self.model_type != "llama" or not metadata.get(WINDOW_KEY)


class Mistral(Llama):
    """llama.cpp ignores the window of its llama architecture, so this is only for one that spans the context."""

    model_type = "mistral"
    keys = LLAMA_KEYS | {"sliding_window": WINDOW_KEY}
    defaults = {WINDOW_KEY: None}
    bias_keys = {}

    def can_write(self, config: Config) -> bool:
        return not has_effective_window(config)


class WindowedMistral(Architecture):
    """Without experts and attention sinks, llama.cpp's mimo2 is the Llama block with a sliding window.

    It aborts unless a layer has full attention, so the file ends with one whose weights are zero.
    """

    name = "mimo2"
    model_type = "mistral"
    keys = Mistral.keys
    tensors = LLAMA_TENSORS
    rope_scalings = ()
    supports_tied_head = False
    has_zero_block = True

    def can_read(self, metadata: Metadata) -> bool:
        return ZERO_BLOCK_KEY in metadata

    def write_metadata(self, config: Config) -> Metadata:
        metadata = super().write_metadata(config)
        return metadata | {
            "block_count": config["num_hidden_layers"] + 1,
            ZERO_BLOCK_KEY: True,
            WINDOW_PATTERN_KEY: [True] * config["num_hidden_layers"] + [False],
            "rope.freq_base_swa": metadata["rope.freq_base"],
            "expert_feed_forward_length": 0,
        }

    def pop_config(self, metadata: Metadata) -> Config:
        del metadata[ZERO_BLOCK_KEY], metadata[WINDOW_PATTERN_KEY], metadata["rope.freq_base_swa"]
        metadata["block_count"] -= 1
        return super().pop_config(metadata)


class Qwen2(Architecture):
    name = model_type = "qwen2"
    keys = LLAMA_KEYS
    tensors = LLAMA_TENSORS
    has_free_head_dim = False


class Qwen3(Architecture):
    name = model_type = "qwen3"
    keys = LLAMA_KEYS
    tensors = LLAMA_TENSORS | {
        "layers.*.self_attn.q_norm": "blk.*.attn_q_norm",
        "layers.*.self_attn.k_norm": "blk.*.attn_k_norm",
    }


class Phi3(Architecture):
    name = model_type = "phi3"
    keys = Mistral.keys
    defaults = Mistral.defaults
    tensors = LLAMA_TENSORS | {
        "layers.*.self_attn.qkv_proj": "blk.*.attn_qkv",
        "layers.*.mlp.gate_up_proj": "blk.*.ffn_up",
    }
    rope_scalings = ("longrope",)
    has_free_head_dim = False

    def write_metadata(self, config: Config) -> Metadata:
        # llama.cpp ignores the window here too.
        return super().write_metadata(config | {"sliding_window": None} if has_effective_window(config) else config)

    def pop_config(self, metadata: Metadata) -> Config:
        config = super().pop_config(metadata)
        trained_length = config["rope_parameters"].get("original_max_position_embeddings")
        config["original_max_position_embeddings"] = trained_length or config["max_position_embeddings"]
        return config | {"sliding_window": config["sliding_window"] or None}


class SmolLM3(Llama):
    """llama.cpp fixes the layers without positions at every fourth, which is also the family's default."""

    name = model_type = "smollm3"
    bias_keys = {}
    rope_scalings = ("linear", "yarn")


class Granite(Llama):
    name = model_type = "granite"
    keys = LLAMA_KEYS | {
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }


class Gemma(Architecture):
    name = model_type = "gemma"
    keys = LLAMA_KEYS
    tensors = (
        LLAMA_TENSORS | OFFSET_NORM_TENSORS | {"layers.*.post_attention_layernorm": ("blk.*.ffn_norm", UNIT_OFFSET)}
    )
    activations = ("gelu_pytorch_tanh",)
    supports_untied_head = False


def get_gemma_query_scalar(config: Config) -> int:
    """Return llama.cpp's `query_pre_attn_scalar`. It recognizes the 27B models by their number of layers."""
    if config["num_hidden_layers"] == {"gemma2": 46, "gemma3_text": 62}[config["model_type"]]:
        return config["hidden_size"] // config["num_attention_heads"]
    return get_head_dim(config)


GEMMA_QUERY_SCALE = create_query_scale_conversion(get_gemma_query_scalar)


class Gemma2(Architecture):
    name = model_type = "gemma2"
    keys = Mistral.keys | {
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
    }
    defaults = {
        WINDOW_KEY: 4096,
        WINDOW_PATTERN_KEY: 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    tensors = LLAMA_TENSORS | OFFSET_NORM_TENSORS | {"layers.*.self_attn.q_proj": ("blk.*.attn_q", GEMMA_QUERY_SCALE)}
    activation_key = "hidden_activation"
    activations = Gemma.activations
    rope_scalings: tuple[str, ...] = ()
    supports_untied_head = False
    folded_keys = ("query_pre_attn_scalar",)

    def write_metadata(self, config: Config) -> Metadata:
        return super().write_metadata(config) | {WINDOW_PATTERN_KEY: find_full_attention_period(config)}

    def pop_config(self, metadata: Metadata) -> Config:
        config = super().pop_config(metadata)
        pattern = metadata.pop(WINDOW_PATTERN_KEY, self.defaults[WINDOW_PATTERN_KEY])
        if isinstance(pattern, list):
            layer_types = ["sliding_attention" if is_sliding else "full_attention" for is_sliding in pattern]
        else:
            layer_types = list_layer_types(config, pattern if config["sliding_window"] else 1, "sliding_attention")
        return config | {"layer_types": layer_types, "query_pre_attn_scalar": get_gemma_query_scalar(config)}


class Gemma3(Gemma2):
    name = "gemma3"
    model_type = "gemma3_text"
    keys = Mistral.keys | {"final_logit_softcapping": "final_logit_softcapping"}
    defaults = {WINDOW_KEY: None, WINDOW_PATTERN_KEY: 6, "final_logit_softcapping": None}
    tensors = (
        LLAMA_TENSORS
        | OFFSET_NORM_TENSORS
        | {"layers.*.self_attn.q_norm": ("blk.*.attn_q_norm", UNIT_OFFSET, GEMMA_QUERY_SCALE)}
    )
    rope_scalings = ("linear",)
    supports_untied_head = True

    def get_rope_parameters(self, config: Config) -> dict[str, Any]:
        rope_by_layer_type = super().get_rope_parameters(config)
        return rope_by_layer_type.get("full_attention") or {"rope_theta": 1e6}

    def write_metadata(self, config: Config) -> Metadata:
        metadata = super().write_metadata(config)
        local_rope = config["rope_parameters"].get("sliding_attention") or {}
        return metadata | {"rope.freq_base_swa": float(local_rope.get("rope_theta", 10000))}

    def pop_config(self, metadata: Metadata) -> Config:
        config = super().pop_config(metadata)
        local_rope = {"rope_type": "default", "rope_theta": metadata.pop("rope.freq_base_swa", 10000.0)}
        config["rope_parameters"] = {"full_attention": config["rope_parameters"], "sliding_attention": local_rope}
        return config | {"final_logit_softcapping": config["final_logit_softcapping"] or None}


class LFM2(Architecture):
    """A convolution layer is marked by a KV head count of 0."""

    name = model_type = "lfm2"
    keys = SIZE_KEYS | {
        "num_key_value_heads": KV_HEADS_KEY,
        "norm_eps": "attention.layer_norm_rms_epsilon",
        "conv_L_cache": "shortconv.l_cache",
    }
    tensors = LLAMA_TENSORS | {
        "embedding_norm": "token_embd_norm",
        "layers.*.operator_norm": "blk.*.attn_norm",
        "layers.*.self_attn.q_layernorm": "blk.*.attn_q_norm",
        "layers.*.self_attn.k_layernorm": "blk.*.attn_k_norm",
        "layers.*.self_attn.out_proj": "blk.*.attn_output",
        "layers.*.conv.in_proj": "blk.*.shortconv.in_proj",
        "layers.*.conv.conv": ("blk.*.shortconv.conv", DEPTHWISE_KERNEL),
        "layers.*.conv.out_proj": "blk.*.shortconv.out_proj",
        "layers.*.ffn_norm": "blk.*.ffn_norm",
        "layers.*.feed_forward.w1": "blk.*.ffn_gate",
        "layers.*.feed_forward.w2": "blk.*.ffn_down",
        "layers.*.feed_forward.w3": "blk.*.ffn_up",
    }
    activation_key = None
    has_free_head_dim = False

    def write_metadata(self, config: Config) -> Metadata:
        kv_head_count = config.get("num_key_value_heads") or config["num_attention_heads"]
        kv_head_counts = [0 if layer_type == "conv" else kv_head_count for layer_type in config["layer_types"]]
        return super().write_metadata(config) | {KV_HEADS_KEY: kv_head_counts}

    def pop_config(self, metadata: Metadata) -> Config:
        config = super().pop_config(metadata)
        kv_head_counts = config["num_key_value_heads"]
        return config | {
            "num_key_value_heads": max(kv_head_counts) or config["num_attention_heads"],
            "layer_types": ["full_attention" if count else "conv" for count in kv_head_counts],
            "block_auto_adjust_ff_dim": False,
        }


VALUE_HEADS = create_value_head_conversion(per_channel=False)
VALUE_ROWS = create_value_head_conversion(per_channel=True)
VALUE_COLUMNS = create_value_head_conversion(per_channel=True, dim=1)


class Qwen35(Architecture):
    name = "qwen35"
    model_type = "qwen3_5_text"
    keys = LLAMA_KEYS | {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    tensors = (
        LLAMA_TENSORS
        | OFFSET_NORM_TENSORS
        | {
            "layers.*.linear_attn.in_proj_qkv": ("blk.*.attn_qkv", VALUE_ROWS),
            "layers.*.linear_attn.in_proj_z": ("blk.*.attn_gate", VALUE_ROWS),
            "layers.*.linear_attn.in_proj_a": ("blk.*.ssm_alpha", VALUE_HEADS),
            "layers.*.linear_attn.in_proj_b": ("blk.*.ssm_beta", VALUE_HEADS),
            "layers.*.linear_attn.conv1d": ("blk.*.ssm_conv1d", DEPTHWISE_KERNEL, VALUE_ROWS),
            "layers.*.linear_attn.A_log": ("blk.*.ssm_a", NEGATIVE_EXPONENT, VALUE_HEADS),
            "layers.*.linear_attn.dt_bias": ("blk.*.ssm_dt.bias", VALUE_HEADS),
            "layers.*.linear_attn.norm": "blk.*.ssm_norm",
            "layers.*.linear_attn.out_proj": ("blk.*.ssm_out", VALUE_COLUMNS),
        }
    )

    def write_metadata(self, config: Config) -> Metadata:
        metadata = super().write_metadata(config)
        frequency_count = metadata["rope.dimension_count"] // 2
        axis_frequency_counts = [len(range(axis, frequency_count, 3)) for axis in range(3)]
        return metadata | {
            # llama.cpp requires value heads as wide as key heads.
            "ssm.inner_size": config["linear_key_head_dim"] * config["linear_num_value_heads"],
            "full_attention_interval": find_full_attention_period(config),
            "rope.dimension_sections": [*axis_frequency_counts, 0],  # For text, the three position axes are equal.
        }

    def pop_config(self, metadata: Metadata) -> Config:
        config = super().pop_config(metadata)
        config["num_hidden_layers"] -= metadata.pop("nextn_predict_layers", 0)
        config["linear_value_head_dim"] = metadata.pop("ssm.inner_size") // config["linear_num_value_heads"]
        config["layer_types"] = list_layer_types(config, metadata.pop("full_attention_interval", 4), "linear_attention")
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        metadata.pop("rope.dimension_sections", None)
        return config


ARCHITECTURES = (
    GPT2(),
    GPTNeoX(),
    Llama(),
    Mistral(),
    WindowedMistral(),
    Qwen2(),
    Qwen3(),
    Phi3(),
    SmolLM3(),
    Granite(),
    Gemma(),
    Gemma2(),
    Gemma3(),
    LFM2(),
    Qwen35(),
)
