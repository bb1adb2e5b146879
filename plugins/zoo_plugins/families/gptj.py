"""EleutherAI's GPT-J."""

import zoo
from zoo_plugins.families import (
    ACTIVATIONS,
    HEADS,
    HubFamily,
    OneOf,
    get_setting,
)
from zoo_plugins.families.gpt2 import GPT2
from zoo_plugins.families.layouts import join_projections
from zoo_plugins.families.settings import Table


class GPTJ(HubFamily):
    """Parallel blocks with one norm, and interleaved rotary positions on part of each head."""

    architecture = "GPTJForCausalLM"
    prefix = "transformer."
    example = GPT2.example | {"rotary_dim": 4}
    keys = {
        "vocab_size": ("vocab_size", 50400),
        "n_positions": ("context_length", 2048),
        "n_embd": ("emb_dim", 4096),
        "n_layer": ("n_layers", 28),
        "n_head": ("n_heads", 16),
        "n_inner": ("feedforward.hidden_dim", None),
        "activation_function": (OneOf("activation", ACTIVATIONS), "gelu_new"),
        "resid_pdrop": ("drop_rate", 0.0),
        "attn_pdrop": ("attention.dropout", 0.0),
        "layer_norm_epsilon": ("norm.eps", 1e-5),
        "tie_word_embeddings": (OneOf("head", HEADS), False),
    }
    defaults = {"rotary_dim": 64}
    fixed = {
        "block": "parallel_shared",
        "position": "rotary",
        "position.layout": "interleaved",
        "qkv_bias": False,
        "attention.out_bias": False,
        "head.bias": True,
    }
    harmless = ["embd_pdrop"]
    config_aliases = GPT2.config_aliases
    tensors = {
        "embedding": "wte",
        "decoder.*.norm.0": "h.*.ln_1",
        "decoder.*.attention.0.qkv": join_projections("h.*.attn"),
        "decoder.*.attention.0.out": "h.*.attn.out_proj",
        "decoder.*.feedforward.0.up": "h.*.mlp.fc_in",
        "decoder.*.feedforward.0.down": "h.*.mlp.fc_out",
        "decoder.final_norm": "ln_f",
    }
    optional = GPT2.optional

    def read(self, config: Table) -> Table:
        return {"position.fraction": config["rotary_dim"] / (config["n_embd"] // config["n_head"])}

    def write(self, model: zoo.Model) -> Table:
        return {"rotary_dim": round((get_setting(model, "position.fraction") or 1) * get_setting(model, "head_dim"))}
