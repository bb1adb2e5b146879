"""Granite 4.0, which mixes Mamba-2 and attention layers."""

import zoo
from zoo_plugins.families import ACTIVATIONS, FULL, ByPart, Fused, LayerType, OneOf, Rope
from zoo_plugins.families.experts import EXPERT_KEYS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.granite import GRANITE_EXPERT_TENSORS, GRANITE_FUSED_EXPERT_TENSORS, MULTIPLIER_KEYS
from zoo_plugins.families.layouts import Tensors
from zoo_plugins.families.llama import ATTENTION_BIAS_KEY, LLAMA_KEYS, LlamaBase
from zoo_plugins.families.settings import Table
from zoo_plugins.hybrid_families.layer_types import LINEAR, MixerLayerTypes, UniformLayerTypes
from zoo_plugins.hybrid_families.mamba2 import compute_expansion_factor, map_mamba_keys, map_mamba_tensors

MAMBA_LAYER = LayerType(
    map_mamba_keys("attention")
    | {
        "mamba_proj_bias": ("attention.in_bias attention.out_bias", False),
        "hidden_act": (OneOf("attention.conv_activation", ACTIVATIONS), "silu"),
        "rms_norm_eps": ("attention.eps", 1e-6),
    },
    {"attention": "mamba2"},
)
EXPERT_LAYER = LayerType(
    {name: EXPERT_KEYS[name] for name in ("intermediate_size", "num_experts_per_tok", "router_aux_loss_coef")}
    | {
        "num_local_experts": ("feedforward.n_experts", 8),
        "shared_intermediate_size": ("feedforward.shared_expert.hidden_dim", 1024),
    },
    {"feedforward": "experts", "feedforward.shared_expert": "gated"},
)
FEEDFORWARD_TYPES = UniformLayerTypes(
    {"dense": LayerType({"shared_intermediate_size": ("feedforward.hidden_dim", 1024)}), "sparse": EXPERT_LAYER},
    lambda config, index: "sparse" if config["num_local_experts"] else "dense",
    config_key=None,
    write_types=lambda names: {"num_local_experts": 0, "num_experts_per_tok": 0},  # Sparse layers replace both.
)
POSITION_TYPES = UniformLayerTypes(
    {"rope": LayerType(rules=[Rope()]), "nope": LayerType(fixed={"position": "none"})},
    lambda config, index: "rope" if config["position_embedding_type"] == "rope" else "nope",
    config_key=None,
    write_types=lambda names: {"position_embedding_type": names[0]},
)


def map_shared_mlp(address: str) -> Tensors:
    """Return the `tensors` entries of the MLP at `address`, which is the whole feed-forward or its shared expert."""
    return {
        f"{address}.gate": Fused("layers.*.shared_mlp.input_linear", 0, 2),
        f"{address}.up": Fused("layers.*.shared_mlp.input_linear", 1, 2),
        f"{address}.down": "layers.*.shared_mlp.output_linear",
    }


class GraniteMoeHybrid(LlamaBase):
    """Granite with Mamba-2 layers. Its MLP is dense, or the shared expert of a mixture of experts."""

    architecture = "GraniteMoeHybridForCausalLM"
    example = LlamaBase.example | {
        "layer_types": [LINEAR, FULL],
        "num_local_experts": 4,
        "shared_intermediate_size": 24,
    }
    example |= {"mamba_n_heads": 8, "mamba_d_state": 6, "mamba_n_groups": 2}
    keys = {name: key for name, key in LLAMA_KEYS.items() if name != "intermediate_size"}
    keys |= ATTENTION_BIAS_KEY | MULTIPLIER_KEYS
    defaults = {"mamba_expand": 2, "position_embedding_type": None}
    rules = [
        POSITION_TYPES,
        FEEDFORWARD_TYPES,
        MixerLayerTypes({FULL: LayerType(), LINEAR: MAMBA_LAYER}, lambda config, index: LINEAR),
    ]
    harmless = [*HARMLESS_EXPERT_KEYS, "mamba_chunk_size"]
    config_aliases = {"layers_block_type": "layer_types"}
    tensors = LlamaBase.tensors | GRANITE_EXPERT_TENSORS
    tensors |= {
        **map_mamba_tensors("decoder.*.attention.0", "layers.*.mamba"),
        "decoder.*.attention.0.out": ByPart(multi_head="layers.*.self_attn.o_proj", mamba2="layers.*.mamba.out_proj"),
        **map_shared_mlp("decoder.*.feedforward.0"),
        **map_shared_mlp("decoder.*.feedforward.0.shared_expert.0"),
    }
    alternative_tensors = GRANITE_FUSED_EXPERT_TENSORS

    def derive_values(self, config: Table) -> Table:
        return {"mamba_d_head": config["mamba_expand"] * config["hidden_size"] // config["mamba_n_heads"]}

    def write(self, model: zoo.Model) -> Table:
        expansion_factor = compute_expansion_factor(model)
        # transformers validates the Mamba-2 sizes even if no layer uses them.
        return {"mamba_n_heads": 1} if expansion_factor is None else {"mamba_expand": expansion_factor}
