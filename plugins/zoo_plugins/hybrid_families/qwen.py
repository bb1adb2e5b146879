"""Qwen3.5 and Qwen3-Next, which have Gated DeltaNet in three layers of four and gated attention in the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

import zoo
from zoo.plugin_api import Fragment
from zoo_plugins.families import (
    ACTIVATIONS,
    FULL,
    ByPart,
    Fused,
    Joined,
    LayerType,
    Layout,
    MultimodalFamily,
    OneOf,
    Rope,
    TensorSite,
)
from zoo_plugins.families.experts import EXPERT_TENSORS, FUSED_EXPERT_TENSORS, HARMLESS_EXPERT_KEYS
from zoo_plugins.families.layouts import Tensors
from zoo_plugins.families.llama import ATTENTION_BIAS_KEY, LLAMA_KEYS, QK_NORM_TENSORS, LlamaBase
from zoo_plugins.families.qwen import DENSE_LAYERS, MOE_EXAMPLE, QWEN_MOE_KEYS, SHARED_EXPERT_TENSORS
from zoo_plugins.families.settings import Table
from zoo_plugins.hybrid_families.layer_types import LINEAR, MixerLayerTypes

DELTANET_LAYER = LayerType(
    {
        "linear_num_key_heads": ("attention.n_key_heads", 16),
        "linear_num_value_heads": ("attention.n_value_heads", 32),
        "linear_key_head_dim": ("attention.key_dim", 128),
        "linear_value_head_dim": ("attention.value_dim", 128),
        "linear_conv_kernel_dim": ("attention.kernel_size", 4),
        "hidden_act": (OneOf("attention.conv_activation", ACTIVATIONS), "silu"),
        "rms_norm_eps": ("attention.eps", 1e-6),
    },
    {"attention": "gated_deltanet"},
)
LAYER_TYPES = MixerLayerTypes(
    {FULL: LayerType(), LINEAR: DELTANET_LAYER},
    lambda config, index: LINEAR if (index + 1) % config["full_attention_interval"] else FULL,
)

# Each head's rows of q_proj are its query and then its output gate.
ATTENTION_QUERY = Fused("layers.*.self_attn.q_proj", 0, 2, interleave="head")
ATTENTION_GATE = Fused("layers.*.self_attn.q_proj", 1, 2, interleave="head")
ATTENTION_QKV = Joined(ATTENTION_QUERY, "layers.*.self_attn.k_proj", "layers.*.self_attn.v_proj")


def map_mixers(qkv: str | Layout, gate: str | Layout, beta: str | Layout, dt: str | Layout) -> Tensors:
    """Return the `tensors` entries of both mixers, given the layouts of Gated DeltaNet's input projections."""
    return QK_NORM_TENSORS | {
        "decoder.*.attention.0.qkv": ByPart(output_gated=ATTENTION_QKV, gated_deltanet=qkv),
        "decoder.*.attention.0.gate": ByPart(output_gated=ATTENTION_GATE, gated_deltanet=gate),
        "decoder.*.attention.0.beta": beta,
        "decoder.*.attention.0.dt": dt,
        "decoder.*.attention.0.conv": "layers.*.linear_attn.conv1d",
        "decoder.*.attention.0.A_log": "layers.*.linear_attn.A_log",
        "decoder.*.attention.0.dt_bias": "layers.*.linear_attn.dt_bias",
        "decoder.*.attention.0.norm": "layers.*.linear_attn.norm",
        "decoder.*.attention.0.out": ByPart(
            output_gated="layers.*.self_attn.o_proj", gated_deltanet="layers.*.linear_attn.out_proj"
        ),
    }


class Qwen35Text(LlamaBase):
    """The language model of Qwen3.5. On text, its three-axis rotary position equals the ordinary one."""

    architecture = "Qwen3_5ForCausalLM"
    example = LlamaBase.example | {
        "head_dim": 16,
        "layer_types": [LINEAR, FULL],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 6,
        "linear_conv_kernel_dim": 3,
    }
    keys = LLAMA_KEYS | ATTENTION_BIAS_KEY
    defaults = {
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 12288,
        "full_attention_interval": 4,
    }
    fixed = LlamaBase.fixed | {"norm": "rmsnorm_offset", "attention": "output_gated", "attention.qk_norm": True}
    rules = [Rope(fraction=0.25), LAYER_TYPES]
    tensors = LlamaBase.tensors | map_mixers(
        qkv="layers.*.linear_attn.in_proj_qkv",
        gate="layers.*.linear_attn.in_proj_z",
        beta="layers.*.linear_attn.in_proj_b",
        dt="layers.*.linear_attn.in_proj_a",
    )
    renamed = {r"^model\.language_model\.": "model."}
    skipped = ["mtp.*", "model.visual.*", "visual.*"]


class Qwen35(MultimodalFamily):
    """The text model of a Qwen3.5 checkpoint."""

    text_families = {"qwen3_5_text": Qwen35Text}
    skipped = Qwen35Text.skipped


@dataclass
class ByKeyHead(Layout):
    """One of the projections that Qwen3-Next stores in a single matrix, interleaved by Gated DeltaNet's key heads."""

    projection: str

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        part = site.parts[0]
        ratio = part.n_value_heads // part.n_key_heads
        value_rows = ratio * part.value_dim
        name = "layers.*.linear_attn.in_proj_qkvz"
        row_counts = {"q": part.key_dim, "k": part.key_dim, "v": value_rows, "z": value_rows}
        if self.projection not in row_counts:
            name = "layers.*.linear_attn.in_proj_ba"
            row_counts = {"b": ratio, "a": ratio}
        shape = (part.n_key_heads * sum(row_counts.values()), site.shape[1])

        def select_region(tensor: Tensor) -> Tensor:
            if tensor.shape != shape:
                raise RuntimeError(f"expected the shape {shape}")
            regions = tensor.unflatten(0, (part.n_key_heads, -1)).split(list(row_counts.values()), dim=1)
            return regions[list(row_counts).index(self.projection)]

        return zoo.Stored(
            [site.format_name(name)],
            lambda tensors: select_region(tensors[0]).flatten(0, 1),
            lambda tensor: [Fragment(tensor, shape, select_region)],
        )


class JoinedDeltaNetQKV(Joined):
    """Gated DeltaNet's q, k and v projections, whose heads differ in count and width."""

    def get_row_ratios(self, part: Any) -> Sequence[int]:
        return part.qkv_widths


class Qwen3Next(LlamaBase):
    """Qwen3.5's layers with a mixture of experts and a gated shared expert."""

    architecture = "Qwen3NextForCausalLM"
    example = Qwen35Text.example | MOE_EXAMPLE | {"shared_expert_intermediate_size": 24}
    keys = QWEN_MOE_KEYS | ATTENTION_BIAS_KEY
    keys |= {"shared_expert_intermediate_size": ("feedforward.shared_expert.hidden_dim", 512)}
    defaults = Qwen35Text.defaults | {
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "intermediate_size": 5632,
        "moe_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    }
    fixed = Qwen35Text.fixed | {
        "feedforward": "experts",
        "feedforward.shared_expert": "gated",
        "feedforward.gate_shared_expert": True,
    }
    rules = [*Qwen35Text.rules, DENSE_LAYERS]
    harmless = HARMLESS_EXPERT_KEYS
    tensors = LlamaBase.tensors | EXPERT_TENSORS | SHARED_EXPERT_TENSORS
    tensors |= map_mixers(
        qkv=JoinedDeltaNetQKV(ByKeyHead("q"), ByKeyHead("k"), ByKeyHead("v")),
        gate=ByKeyHead("z"),
        beta=ByKeyHead("b"),
        dt=ByKeyHead("a"),
    )
    alternative_tensors = FUSED_EXPERT_TENSORS
    skipped = ["mtp.*"]

    def derive_values(self, config: Table) -> Table:
        if config["num_experts"]:
            return {}
        # Every layer is dense, and the unused options of the experts only have to be valid.
        return {"num_experts": 1, "num_experts_per_tok": 1, "mlp_only_layers": range(config["num_hidden_layers"])}
