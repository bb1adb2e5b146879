"""Mistral's families."""

import zoo
from zoo_plugins.families import (
    MultimodalFamily,
    Nullable,
    Rope,
)
from zoo_plugins.families.experts import EXPERT_KEYS, FUSED_EXPERT_TENSORS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layer_types import create_window_types
from zoo_plugins.families.layouts import map_gated_mlp
from zoo_plugins.families.llama import (
    LLAMA_KEYS,
    LlamaBase,
)
from zoo_plugins.families.rope import TRAINED_LENGTH
from zoo_plugins.families.settings import Keys, Table

WINDOW_KEY: Keys = {"sliding_window": (Nullable("attention.window"), 4096)}
MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "intermediate_size": 14336}


class Ministral(LlamaBase):
    """Llama with a sliding window in the layers that `layer_types` selects."""

    architecture = "MinistralForCausalLM"
    defaults = MISTRAL_DEFAULTS
    rules = [Rope(), create_window_types(lambda config, index: config["sliding_window"] is not None, 4096)]


class Mistral(LlamaBase):
    """Llama with a sliding window in every layer."""

    architecture = "MistralForCausalLM"
    keys = LLAMA_KEYS | WINDOW_KEY
    defaults = MISTRAL_DEFAULTS

    def read_config(self, config: Table, files: zoo.Files | None) -> Table:
        if "layer_types" in config:  # transformers opens such a config as Ministral.
            return Ministral().read_config(config, files)
        return super().read_config(config, files)


class Mixtral(LlamaBase):
    """Mistral with a mixture of experts."""

    architecture = "MixtralForCausalLM"
    keys = EXPERT_KEYS | WINDOW_KEY | {"num_local_experts": ("feedforward.n_experts", 8)}
    defaults = MISTRAL_DEFAULTS | {"rms_norm_eps": 1e-5, "sliding_window": None}
    fixed = LlamaBase.fixed | {"feedforward": "experts"}
    rules = [Rope(1e6)]
    harmless = [*HARMLESS_EXPERT_KEYS, "router_jitter_noise"]
    config_aliases = {"num_experts": "num_local_experts"}
    tensors = LlamaBase.tensors | {
        "decoder.*.feedforward.0.router": "layers.*.block_sparse_moe.gate",
        **map_gated_mlp("decoder.*.feedforward.0.expert.*", "layers.*.block_sparse_moe.experts.*", "w1 w3 w2"),
    }
    alternative_tensors = FUSED_EXPERT_TENSORS


class QueryScaledRope(Rope):
    """The rotary settings, including the query scale `llama_4_scaling_beta`."""

    def read_keys(self, config: Table) -> Table:
        table = super().read_keys(config)
        parameters = self.get_parameters(config)
        if not parameters.get("llama_4_scaling_beta"):
            return table
        del table["position.fraction"]
        return table | {
            "position": "rotary_query_scaled",
            "position.beta": parameters["llama_4_scaling_beta"],
            "position.trained_length": parameters[TRAINED_LENGTH],
        }

    def write_parameters(self, position_name: str, options: Table) -> Table:
        query_scale = {
            "llama_4_scaling_beta": options.get("beta", 0.0),
            TRAINED_LENGTH: options.get("trained_length", 1),
        }
        return query_scale | super().write_parameters(position_name, options)


class Ministral3(LlamaBase):
    """Mistral with YaRN, and queries that grow past the trained length."""

    architecture = "Ministral3ForCausalLM"
    keys = LLAMA_KEYS | WINDOW_KEY
    defaults = MISTRAL_DEFAULTS | {
        "vocab_size": 131072,
        "max_position_embeddings": 262144,
        "num_hidden_layers": 34,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
    }
    rules = [
        QueryScaledRope(
            parameters={
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "attention_factor": 1.0,
                "llama_4_scaling_beta": 0.1,
                TRAINED_LENGTH: 16384,
            },
            rope_types=("default", "linear", "llama3", "yarn"),
        )
    ]


class Mistral3(MultimodalFamily):
    """The text model of Ministral 3 and Mistral Small 3.1."""

    text_families = {"mistral": Mistral, "ministral": Ministral, "ministral3": Ministral3}
    skipped = ["*vision_tower.*", "*multi_modal_projector.*"]
