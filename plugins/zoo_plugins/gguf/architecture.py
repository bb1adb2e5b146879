"""The base class of the tables that relate a llama.cpp architecture to a family, for import and export alike."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import zoo
from zoo_plugins.gguf.conversions import Config, Conversion, get_head_dim
from zoo_plugins.gguf.rope import pop_rope, write_rope

type Metadata = dict[str, Any]
type TensorTable = dict[str, str | tuple[str, *tuple[Conversion, ...]]]

EMBEDDING_TENSOR = "token_embd.weight"
OUTPUT_TENSOR = "output.weight"


class Architecture:
    """Converts between a family's transformers format and GGUF. Metadata keys omit the architecture's prefix.

    The tables hold only what llama.cpp computes. Export passes a config through them and back, so any setting that
    they lack appears as a difference from the model.
    """

    name: str
    """The value of `general.architecture`."""

    model_type: str
    """The name of the family."""

    keys: Mapping[str, str] = {}
    """The metadata key of each config key."""

    defaults: Metadata = {}
    """The value that llama.cpp assumes for a metadata key that a file lacks."""

    tensors: TensorTable = {}
    """For each module or tensor name after the family's prefix: its GGUF name, and conversions in export order."""

    bias_keys: Mapping[str, str] = {}
    """For each config key that enables biases, the end of the name of one such tensor."""

    activation_key: str | None = "hidden_act"
    activations: tuple[str, ...] = ("silu",)
    """The activations that llama.cpp computes or approximates. The first is the default."""

    rope_scalings: tuple[str, ...] | None = ("linear", "yarn")
    """The supported values of `rope_type`, or None if the architecture has no rotary positions."""

    has_free_head_dim = True
    """False if llama.cpp requires `head_dim == hidden_size / num_attention_heads`."""

    supports_tied_head = True
    supports_untied_head = True
    has_zero_block = False
    """Whether the file has one more block than the model, whose weights are zero."""

    folded_keys: tuple[str, ...] = ()
    """The config keys that export folds into tensors."""

    def can_write(self, config: Config) -> bool:
        """Return whether to export `config` with this table. The first of its `model_type` that can is used."""
        return True

    def can_read(self, metadata: Metadata) -> bool:
        """Return whether to import `metadata` with this table. The first of its `name` that can is used."""
        return True

    def write_metadata(self, config: Config) -> Metadata:
        """Return the metadata for a transformers config. Override it for what `keys` cannot express."""
        metadata = {key: config[name] for name, key in self.keys.items() if config.get(name) is not None}
        activation = config.get(self.activation_key or "")
        if activation in self.activations[1:]:
            metadata["hidden_activation"] = activation  # Only import reads it.
        if self.rope_scalings is None:
            return metadata
        head_dim = get_head_dim(config)
        if self.has_free_head_dim:
            metadata |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
        return metadata | write_rope(self.get_rope_parameters(config), head_dim, self.rope_scalings)

    def pop_config(self, metadata: Metadata) -> Config:
        """Remove what `write_metadata` writes from `metadata`, and return it as a transformers config."""
        metadata.setdefault("attention.head_count_kv", metadata.get("attention.head_count"))
        config = {"model_type": self.model_type}
        for name, key in self.keys.items():
            if key not in metadata and key not in self.defaults:
                raise zoo.ZooError(f"the metadata lacks {self.name}.{key}.")
            config[name] = metadata.pop(key, self.defaults.get(key))
        if self.activation_key:
            config[self.activation_key] = metadata.pop("hidden_activation", self.activations[0])
        if self.rope_scalings is None:
            return config
        return self._pop_attention_config(metadata, config)

    def get_rope_parameters(self, config: Config) -> dict[str, Any]:
        """Return the rotary settings that the metadata's `rope` keys describe."""
        if not config.get("rope_parameters"):
            raise zoo.ZooError(f"llama.cpp's {self.name} requires rotary positions.")
        return config["rope_parameters"]

    def infer_tensor_config(self, tensor_names: Collection[str]) -> Config:
        """Return the config values that GGUF expresses by the presence of tensors."""
        config = {key: any(name.endswith(suffix) for name in tensor_names) for key, suffix in self.bias_keys.items()}
        return config | {"tie_word_embeddings": OUTPUT_TENSOR not in tensor_names}

    def round_trip_config(self, config: Config) -> Config:
        """Return what remains of `config` in a GGUF file."""
        tensor_keys = ("vocab_size", "tie_word_embeddings", *self.bias_keys, *self.folded_keys)
        tensor_config = {key: config[key] for key in tensor_keys if key in config}
        if not self.supports_untied_head:
            tensor_config["tie_word_embeddings"] = True
        try:
            metadata = self.write_metadata(config)
        except KeyError as error:  # A family omits the settings of parts that the model lacks.
            raise zoo.ZooError(f"llama.cpp's {self.name} requires the setting {error}.") from None
        return self.pop_config(metadata) | tensor_config

    def map_tensor(self, name: str) -> tuple[str, list[Conversion]]:
        """Return the GGUF name and the conversions for a transformers name without the family's prefix."""
        index_match = re.search(r"(?<=\.)\d+(?=\.)", name)
        layer_index = index_match[0] if index_match else ""
        pattern = name.replace(f".{layer_index}.", ".*.", 1)
        module, _, parameter = pattern.rpartition(".")
        entry = self.tensors.get(pattern) or self.tensors.get(module)
        if entry is None:
            raise zoo.ZooError(f"llama.cpp's {self.name} has no tensor for {name}.")
        gguf_name, *conversions = (entry,) if isinstance(entry, str) else entry
        suffix = "" if pattern in self.tensors else f".{parameter}"
        return gguf_name.replace("*", layer_index) + suffix, conversions

    def _pop_attention_config(self, metadata: Metadata, config: Config) -> Config:
        head_dim = metadata.pop("attention.key_length", None) or get_head_dim(config)
        if (value_dim := metadata.pop("attention.value_length", head_dim)) != head_dim:
            raise zoo.ZooError(f"value_length={value_dim} with key_length={head_dim} is not implemented.")
        if head_dim != get_head_dim(config) or self.has_free_head_dim:
            config["head_dim"] = head_dim
        return config | {"rope_parameters": pop_rope(metadata, head_dim, config["max_position_embeddings"])}
