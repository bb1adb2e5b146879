"""Cohere's Command R7B."""

import zoo
from zoo_plugins.families import (
    LayerType,
    Rope,
)
from zoo_plugins.families.layer_types import create_window_types
from zoo_plugins.families.llama import (
    ACTIVATION_KEY,
    ATTENTION_BIAS_KEY,
    SIZE_KEYS,
    LlamaBase,
)
from zoo_plugins.families.settings import Table


class Cohere2(LlamaBase):
    """Parallel blocks with one LayerNorm, scaled logits, and no position encoding in the global layers."""

    architecture = "Cohere2ForCausalLM"
    keys = SIZE_KEYS | ACTIVATION_KEY | ATTENTION_BIAS_KEY
    keys |= {"layer_norm_eps": ("norm.eps", 1e-5), "logit_scale": ("head.multiplier", 0.0625)}
    defaults = {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "hidden_size": 8192,
        "num_hidden_layers": 40,
        "num_attention_heads": 64,
        "intermediate_size": 22528,
        "tie_word_embeddings": True,
        "sliding_window_pattern": 4,
    }
    fixed = LlamaBase.fixed | {"norm": "layernorm", "block": "parallel_shared"}
    rules = [
        Rope(layout="interleaved"),
        create_window_types(
            lambda config, index: (index + 1) % config["sliding_window_pattern"] != 0,
            4096,
            full=LayerType(fixed={"position": "none"}),
        ),
    ]

    def derive_values(self, config: Table) -> Table:
        if config["sliding_window"] is None:
            raise zoo.ZooError("sliding_window is null, which is not implemented.")
        return {}
