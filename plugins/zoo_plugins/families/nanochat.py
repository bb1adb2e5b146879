"""Karpathy's nanochat."""

from zoo_plugins.families import Nullable, Rope
from zoo_plugins.families.llama import ATTENTION_BIAS_KEY, LLAMA_KEYS, LlamaBase


class NanoChat(LlamaBase):
    """Weightless RMS norms, also after the embedding and on q and k; a ReLU² MLP; and soft-capped logits."""

    architecture = "NanoChatForCausalLM"
    keys = LLAMA_KEYS | ATTENTION_BIAS_KEY | {"final_logit_softcapping": (Nullable("head.softcap"), 15.0)}
    defaults = {
        "vocab_size": 50304,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 6,
        "intermediate_size": 8192,
        "hidden_act": "relu2",
    }
    fixed = {"norm": "rmsnorm_weightless", "embedding_norm": True, "attention.qk_norm": "after_rotation", "bias": False}
    rules = [Rope(layout="halves_reversed")]
    tensors = LlamaBase.tensors | {
        "decoder.*.feedforward.0.up": "layers.*.mlp.fc1",
        "decoder.*.feedforward.0.down": "layers.*.mlp.fc2",
    }
