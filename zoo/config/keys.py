"""The keys of a variant that are not parts, with their types and limits."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from zoo.registry.kinds import Scope
from zoo.registry.signature import REQUIRED, Option

MAX_LAYERS = 1024
STACKS = ("encoder", "decoder")
OPTION_TABLES = ("generation", "training")  # default options, which generation and training validate


@dataclass(frozen=True)
class Key:
    """The definition of one key."""

    option: Option
    scope: Scope  # the narrowest table that may set it
    help_text: str


def _define_key(name: str, annotation: Any, default: Any, scope: Scope, help_text: str) -> Key:
    return Key(Option(name, annotation, default), scope, help_text)


def _define_size(name: str, limit: int, default: Any, scope: Scope, help_text: str) -> Key:
    return _define_key(name, Annotated[int, Field(ge=1, le=limit)], default, scope, help_text)


def _index_by_name(*keys: Key) -> dict[str, Key]:
    return {key.option.name: key for key in keys}


DropoutRate = Annotated[float, Field(ge=0, lt=1)]
LayerList = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=MAX_LAYERS)]

# The keys that constructors can receive by name. A default of None is derived from the other keys.
INJECTED_KEYS = _index_by_name(
    _define_size("vocab_size", 2**24, REQUIRED, "model", "The number of rows of the embedding."),
    _define_size("context_length", 2**24, REQUIRED, "stack", "The maximum sequence length in tokens."),
    _define_size("emb_dim", 2**16, REQUIRED, "model", "The width of the residual stream (hidden size)."),
    _define_size("n_heads", 2**12, REQUIRED, "layer", "The number of attention heads."),
    _define_size("n_layers", MAX_LAYERS, REQUIRED, "stack", "The number of blocks in a stack."),
    _define_size("head_dim", 2**16, None, "layer", "The width of a head. The default is emb_dim / n_heads."),
    _define_key("drop_rate", DropoutRate, 0.0, "layer", "The dropout rate of embeddings, attention and residuals."),
    _define_key("bias", bool, True, "layer", "Whether linear layers and norms have biases."),
    _define_key("qkv_bias", bool, None, "layer", "Whether q, k and v have biases. The default is `bias`."),
    _define_key("embedding_norm", bool, False, "stack", "Whether a norm follows the embeddings."),
    _define_key("final_norm", bool, None, "stack", "Whether a norm ends the stack. The block sets the default."),
)

KEYS = INJECTED_KEYS | _index_by_name(
    _define_key("description", str, "", "model", "One line for `zoo list`."),
    _define_key("chat_template", str, None, "model", "A Jinja chat template that replaces the tokenizer's."),
    _define_key("extends", str, None, "model", "The variant to inherit all keys from."),
    _define_key("weights", str | bool, None, "model", "A hub id or a path. False drops inherited weights."),
    _define_key("revision", str, None, "model", "The commit, branch or tag of hub weights."),
    _define_key("keep_layers", LayerList, None, "stack", "Builds the model from only these layers."),
    _define_key("layer_indices", LayerList, None, "stack", "Each layer's index before keep_layers. Saving sets it."),
    _define_size("original_n_layers", 2**16, None, "stack", "n_layers before keep_layers. Saving sets it."),
)
