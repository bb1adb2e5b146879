"""BigCode's StarCoder 1 and 2."""

import zoo
from zoo_plugins.families import (
    ByHead,
    HubFamily,
    Layout,
    TensorSite,
    get_setting,
)
from zoo_plugins.families.gpt2 import GPT2
from zoo_plugins.families.llama import (
    ACTIVATION_KEY,
    SIZE_KEYS,
    LlamaBase,
)
from zoo_plugins.families.settings import Table


class MultiQueryOrByHead(ByHead):
    """q, k and v one after another with one key head, and by head otherwise."""

    def locate_tensor(self, site: TensorSite) -> zoo.Stored:
        if site.parts[0].n_kv_heads == 1:
            return Layout(self.name).locate_tensor(site)
        return super().locate_tensor(site)


class GPTBigCode(HubFamily):
    """StarCoder and SantaCoder: GPT-2 with multi-query attention."""

    architecture = "GPTBigCodeForCausalLM"
    prefix = "transformer."
    example = GPT2.example
    keys = GPT2.keys
    defaults = {"activation_function": "gelu_pytorch_tanh", "multi_query": True, "scale_attn_weights": True}
    requires = GPT2.requires
    harmless = ["embd_pdrop", "attention_softmax_in_fp32", "scale_attention_softmax_in_fp32"]
    config_aliases = GPT2.config_aliases
    tensors = GPT2.tensors | {
        "decoder.*.attention.0.qkv": MultiQueryOrByHead("h.*.attn.c_attn"),
        "decoder.*.attention.0.out": "h.*.attn.c_proj",
        "decoder.*.feedforward.0.up": "h.*.mlp.c_fc",
        "decoder.*.feedforward.0.down": "h.*.mlp.c_proj",
    }

    def read(self, config: Table) -> Table:
        return {
            "attention.n_kv_heads": 1 if config["multi_query"] else None,
            "attention.scale": None if config["scale_attn_weights"] else 1.0,
        }

    def write(self, model: zoo.Model) -> Table:
        return {
            "multi_query": get_setting(model, "attention.n_kv_heads") == 1,
            "scale_attn_weights": get_setting(model, "attention.scale") != 1,
            "embd_pdrop": get_setting(model, "drop_rate"),
        }


class Starcoder2(LlamaBase):
    """Rotary positions and grouped-query attention, with GPT-2's LayerNorm and MLP."""

    architecture = "Starcoder2ForCausalLM"
    keys = (
        SIZE_KEYS
        | ACTIVATION_KEY
        | {
            "norm_epsilon": ("norm.eps", 1e-5),
            "residual_dropout": ("drop_rate", 0.0),
            "sliding_window": ("attention.window", None),
            "use_bias": ("qkv_bias attention.out_bias feedforward.linear_bias", True),
        }
    )
    defaults = {
        "vocab_size": 49152,
        "max_position_embeddings": 4096,
        "hidden_size": 3072,
        "num_hidden_layers": 30,
        "num_attention_heads": 24,
        "num_key_value_heads": 2,
        "intermediate_size": 12288,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    }
    fixed = {}
    harmless = ["embedding_dropout"]
    tensors = LlamaBase.tensors | {
        "decoder.*.feedforward.0.up": "layers.*.mlp.c_fc",
        "decoder.*.feedforward.0.down": "layers.*.mlp.c_proj",
    }
