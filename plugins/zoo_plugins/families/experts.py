"""The tables that the families with a mixture of experts share."""

from zoo_plugins.families.layouts import Tensors, map_gated_mlp, map_stacked_experts
from zoo_plugins.families.llama import LLAMA_KEYS
from zoo_plugins.families.settings import Keys

EXPERT_KEYS: Keys = LLAMA_KEYS | {
    "intermediate_size": ("feedforward.expert.hidden_dim", 11008),
    "num_experts_per_tok": ("feedforward.top_k", 2),
    "router_aux_loss_coef": ("feedforward.balance", 0.001),
}
HARMLESS_EXPERT_KEYS = ["output_router_logits"]

EXPERT_TENSORS: Tensors = {
    "decoder.*.feedforward.0.router": "layers.*.mlp.gate",
    **map_gated_mlp("decoder.*.feedforward.0.expert.*", "layers.*.mlp.experts.*"),
}
# The layout that transformers holds in memory, and writes with save_original_format=False.
FUSED_EXPERT_TENSORS: Tensors = {
    "decoder.*.feedforward.0.router": "layers.*.mlp.gate",
    **map_stacked_experts("layers.*.mlp.experts.gate_up_proj", "layers.*.mlp.experts.down_proj"),
}
