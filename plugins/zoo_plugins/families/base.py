"""The base class that turns a family's tables into loading and export."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import zoo
from zoo_plugins.families.generation import list_unapplied_settings, read_generation
from zoo_plugins.families.layouts import Layout, TensorSite, to_layout
from zoo_plugins.families.settings import Key, KeyTable, Rule, Table, merge_configs, remove_implied_keys
from zoo_plugins.tokenizers.hub_config import get_start_and_end_ids, read_special_token_ids

# transformers applies these to any model type. A family that does not read one accepts only this value.
GENERIC_REQUIREMENTS = {
    "is_causal": True,
    "per_layer_config": None,
    "pruned_heads": None,
    "quantization_config": None,
}


class HubFamily(zoo.Family):
    """A family written as tables, each of which serves both loading and export."""

    architecture: str
    """The class that transformers opens it with."""

    keys: Mapping[str, tuple[str | Key, Any]] = {}
    """For each config key: the variant's dotted keys that it sets, and its value when a config omits it."""

    defaults: Table = {}
    """Values for omitted config keys. They replace those in `keys` and `rules`, and declare what methods read."""

    fixed: Table = {}
    """The variant's keys that are the same for the whole family."""

    rules: Sequence[Rule] = ()
    """Conversions of several config keys at once, such as `Rope` and `LayerTypes`."""

    requires: Table = {}
    """Config keys for which only one value is implemented. Any other value raises `ZooError`."""

    harmless: Sequence[str] = ()
    """Config keys that are ignored, because they do not affect the logits in evaluation mode."""

    config_aliases: Mapping[str, str] = {}
    """Other spellings of config keys, each with its main name. The alias has precedence, as in transformers."""

    tensors: Mapping[str, str | Layout] = {}
    """For the address of each module or single tensor, its name after `prefix`. A * is a layer or expert index."""

    alternative_tensors: Mapping[str, str | Layout] = {}
    """Entries like those of `tensors` for a second layout, which loads and is never written."""

    renamed: Mapping[str, str] = {}
    """Regular expressions and their replacements, which convert other tensor names to those of `tensors`."""

    def derive_values(self, config: Table) -> Table:
        """Return the config values that follow from others. They replace the config's own before the tables apply."""
        return {}

    def read(self, config: Table) -> Table:
        """Return further keys of the variant, where the tables are not enough."""
        return {}

    def write(self, model: zoo.Model) -> Table:
        """Return the config values that `read` reads."""
        return {}

    def get_defaults(self) -> Table:
        """Return every config key that the family reads, with its value when a config omits it."""
        defaults: Table = {}
        for rule in self._list_rules():
            defaults |= rule.get_defaults()
        return defaults | self.defaults

    def read_config(self, config: Table, files: zoo.Files | None) -> Table:
        aliased = {name: config[alias] for alias, name in self.config_aliases.items() if config.get(alias) is not None}
        try:
            self._check_requirements(config)
            config = self.get_defaults() | config | aliased
            config |= self.derive_values(config)
            table = dict(self.fixed)
            for rule in self._list_rules():
                table |= rule.read_keys(config)
            table = remove_implied_keys(table | self.read(config))
        except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise zoo.ZooError(f"a value is missing or of the wrong kind: {error!r}.") from None
        if files is None:
            return table
        return table | {"tokenizer": _select_tokenizer(files), "generation": read_generation(files, "encoder" in table)}

    def write_config(self, model: zoo.Model) -> Table:
        config: Table = {"architectures": [self.architecture]}
        for rule in self._list_rules():
            config = merge_configs(config, rule.write_keys(model))
        return merge_configs(config, self.write(model))

    def list_load_notes(self, config: Table, files: zoo.Files) -> list[str]:
        return list_unapplied_settings(files, "encoder" in self.fixed)

    def rename_tensor(self, name: str) -> str:
        for pattern, replacement in self.renamed.items():
            name = re.sub(pattern, replacement, name)
        return name

    def stored(self, address: str, model: zoo.Model) -> zoo.Stored:
        stored = self._locate_tensor({"head.out": "lm_head", **self.tensors}, address, model)
        if stored is None:
            raise zoo.ZooError(f"{self.architecture} has no place for {address}.")
        return replace(stored, alternative=self._locate_tensor(self.alternative_tensors, address, model))

    def _list_rules(self) -> list[Rule]:
        return [KeyTable(self.keys), *self.rules]

    def _check_requirements(self, config: Table) -> None:
        unread = {name: value for name, value in config.items() if name not in self.get_defaults()}
        for requirements, values in ((GENERIC_REQUIREMENTS, unread), (self.requires, config)):
            for name, expected in requirements.items():
                if (values.get(name, expected) or None) != (expected or None):
                    raise zoo.ZooError(f"{name} is {config[name]}, which is not implemented.")
        if len(set(unread.get("layer_types") or ())) > 1:
            raise zoo.ZooError(f"layer_types mixes several types, which {self.architecture} does not implement.")

    def _locate_tensor(self, table: Mapping[str, str | Layout], address: str, model: zoo.Model) -> zoo.Stored | None:
        module_address, _, tensor_name = address.rpartition(".")
        module_suffix = ".bias" if tensor_name == "bias" else ".weight"
        for candidate, suffix in ((address, ""), (module_address, module_suffix)):
            for pattern, entry in table.items():
                if match := re.fullmatch(pattern.replace(".", r"\.").replace("*", r"(\d+)"), candidate):
                    shapes, parts = self._index_model(model)
                    owners = [parts[owner] for owner in _list_ancestors(address) if owner in parts]
                    prefix = "" if module_address == "head.out" else self.prefix
                    indices = tuple(map(int, match.groups()))
                    site = TensorSite(shapes.get(address, ()), indices, owners, prefix, suffix)
                    return to_layout(entry).locate_tensor(site)
        return None

    def _index_model(self, model: zoo.Model) -> tuple[dict[str, tuple[int, ...]], dict[str, zoo.Part]]:
        """Return the shapes and parts of `model` by address. The cache keeps `stored` from being quadratic."""
        if model not in self._model_indexes:
            shapes = {address: tuple(tensor.shape) for address, tensor in model.tensors().items()}
            shapes |= {
                f"{address}.weight": (layer.out_features, layer.in_features)  # It may be quantized.
                for address, layer in model.linear_layers().items()
            }
            self._model_indexes[model] = (shapes, model.get_parts())
        return self._model_indexes[model]

    @cached_property
    def _model_indexes(self) -> WeakKeyDictionary[zoo.Model, Any]:
        return WeakKeyDictionary()


def _list_ancestors(address: str) -> list[str]:
    names = address.split(".")
    return [".".join(names[:length]) for length in range(len(names) - 1, 0, -1)]


def _select_tokenizer(files: zoo.Files) -> Table:
    if files.find_file("source.spm"):
        return {"type": "marian", "source": "."}
    if files.find_file("tokenizer.json", "merges.txt"):
        return {"type": "hub", "source": "."}
    start_id, end_ids = get_start_and_end_ids(read_special_token_ids(files))
    return {"type": "ids", "start_id": start_id, "end_ids": end_ids}
