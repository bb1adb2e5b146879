"""Nemotron-H and Nemotron 3, whose blocks each have a single sublayer."""

from zoo_plugins.families import ACTIVATIONS, FULL, ByPart, Fused, HubFamily, LayerType, OneOf
from zoo_plugins.families.experts import HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layouts import join_projections
from zoo_plugins.families.llama import SIZE_KEYS, LlamaBase
from zoo_plugins.families.settings import Table
from zoo_plugins.hybrid_families.deepseek import GROUPED_ROUTER_KEYS
from zoo_plugins.hybrid_families.layer_types import LINEAR, MixerLayerTypes
from zoo_plugins.hybrid_families.mamba2 import HARMLESS_MAMBA_KEYS, MAMBA_KEYS, map_mamba_tensors

TYPE_BY_PATTERN_SYMBOL = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
MAMBA_LAYER = LayerType(
    MAMBA_KEYS
    | {
        "mamba_num_heads": ("attention.n_ssm_heads", 128),
        "mamba_head_dim": ("attention.ssm_head_dim", 64),
        "ssm_state_size": ("attention.state_dim", 128),
        "mamba_hidden_act": (OneOf("attention.conv_activation", ACTIVATIONS), "silu"),
        "layer_norm_epsilon": ("attention.eps", 1e-5),
    },
    {"attention": "mamba2"},
)
MLP_LAYER = LayerType(fixed={"block": "feedforward_only"})
EXPERT_LAYER = LayerType(
    GROUPED_ROUTER_KEYS
    | {
        "moe_intermediate_size": ("feedforward.expert.hidden_dim", 7688),
        "moe_shared_expert_intermediate_size": ("feedforward.shared_expert.hidden_dim", 7688),
    },
    MLP_LAYER.fixed
    | {"feedforward": "sigmoid_experts", "feedforward.shared_expert": "mlp"}
    | {"feedforward.expert": "mlp", "feedforward.expert.linear_bias": False},
)
LAYER_TYPES = MixerLayerTypes(
    {FULL: LayerType(), LINEAR: MAMBA_LAYER, "mlp": MLP_LAYER, "moe": EXPERT_LAYER},
    lambda config, index: TYPE_BY_PATTERN_SYMBOL[config["hybrid_override_pattern"][index]],
    config_key="layers_block_type",
)


class NemotronH(HubFamily):
    """Each block is Mamba-2, attention with no position encoding, a ReLU² MLP, or a mixture of such MLPs."""

    architecture = "NemotronHForCausalLM"
    prefix = "backbone."
    example = LlamaBase.example | {"num_hidden_layers": 4, "layers_block_type": [LINEAR, "moe", FULL, "mlp"]}
    example |= {"mamba_num_heads": 4, "mamba_head_dim": 6, "ssm_state_size": 8, "n_groups": 2}
    example |= {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24}
    keys = {name: key for name, key in SIZE_KEYS.items() if name != "tie_word_embeddings"} | {
        "mlp_hidden_act": (OneOf("activation", ACTIVATIONS), "relu2"),
        "mlp_bias": ("bias", False),
        "layer_norm_epsilon": ("norm.eps", 1e-5),
    }
    defaults = {
        "vocab_size": 131072,
        "max_position_embeddings": 4096,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 21504,
        "hybrid_override_pattern": "ME*-",
        "layer_types": None,
    }
    fixed = {"block": "attention_only", "norm": "rmsnorm", "position": "none"}
    fixed |= {"head": "linear", "qkv_bias": False, "attention.out_bias": False}
    rules = [LAYER_TYPES]
    requires = {"moe_latent_size": None}
    harmless = [*HARMLESS_MAMBA_KEYS, *HARMLESS_EXPERT_KEYS, "mtp_layers_block_type", "num_nextn_predict_layers"]
    harmless += ["attention_bias", "hidden_dropout", "mamba_proj_bias", "n_shared_experts", "sliding_window"]
    harmless += ["mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "num_logits_to_keep", "use_mamba_kernels"]
    harmless += ["tie_word_embeddings"]  # transformers never ties this head.
    config_aliases = {
        "layer_types": "layers_block_type",
        "num_local_experts": "n_routed_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_dt_limit": "time_step_limit",
        "mamba_conv_bias": "use_conv_bias",
    }
    tensors = {
        "embedding": "embeddings",
        "decoder.*.norm.0": "layers.*.norm",
        **map_mamba_tensors("decoder.*.attention.0", "layers.*.mixer"),
        "decoder.*.attention.0.qkv": join_projections("layers.*.mixer"),
        "decoder.*.attention.0.out": ByPart(multi_head="layers.*.mixer.o_proj", mamba2="layers.*.mixer.out_proj"),
        "decoder.*.feedforward.0.up": "layers.*.mixer.up_proj",
        "decoder.*.feedforward.0.down": "layers.*.mixer.down_proj",
        "decoder.*.feedforward.0.router": "layers.*.mixer.gate",
        "decoder.*.feedforward.0.selection_bias": "layers.*.mixer.gate.e_score_correction_bias",
        "decoder.*.feedforward.0.expert.*.up": "layers.*.mixer.experts.*.up_proj",
        "decoder.*.feedforward.0.expert.*.down": "layers.*.mixer.experts.*.down_proj",
        "decoder.*.feedforward.0.shared_expert.0.up": "layers.*.mixer.shared_experts.up_proj",
        "decoder.*.feedforward.0.shared_expert.0.down": "layers.*.mixer.shared_experts.down_proj",
        "decoder.final_norm": "norm_f",
    }
    alternative_tensors = {
        "decoder.*.feedforward.0.expert.*.up.weight": Fused("layers.*.mixer.experts.up_proj", stacked=True),
        "decoder.*.feedforward.0.expert.*.down.weight": Fused("layers.*.mixer.experts.down_proj", stacked=True),
    }
    renamed = {r"^model\.": "backbone.", r"(^|\.)embedding\.": r"\1embeddings."}
    skipped = ["mtp.*"]

    def derive_values(self, config: Table) -> Table:
        return {"num_hidden_layers": len(config["layers_block_type"] or config["hybrid_override_pattern"])}
