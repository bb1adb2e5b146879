"""Identifies a checkpoint's format and reads its variant, without reading its weights."""

from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from zoo.checkpoint.model_files import FORMAT, HUB_CONFIG, MANIFEST, PEFT_CONFIG, WEIGHT_NAMES
from zoo.checkpoint.repository import Files
from zoo.checkpoint.tensors import LazyTensors
from zoo.checkpoint.transforms import TRANSFORM_TYPES
from zoo.config.settings import expand_dotted_keys
from zoo.errors import ZooError, add_error_context, format_truncated_list
from zoo.filesystem import read_toml
from zoo.interfaces.formats import Family, Stored
from zoo.model.transformer import Transformer
from zoo.registry.plugins import is_same_package
from zoo.registry.registry import Registry

UNSUPPORTED_FILE_TYPES = {
    ("pt", "pth", "ckpt", "bin", "pkl"): "a PyTorch pickle or other binary file, which has no config",
    ("safetensors",): "a file of weights, which has no config",
    ("onnx",): "an ONNX graph",
    ("h5", "keras", "msgpack", "npz"): "a TensorFlow, Flax or NumPy checkpoint",
    ("json", "toml"): "a configuration file, which has no weights",
    ("zip", "tar", "gz", "tgz"): "an archive",
}


class AddressFamily(Family):
    """The layout of a saved model, which stores each tensor under its address."""

    def stored(self, address: str, model: Transformer) -> Stored:
        return Stored([address])


@dataclass
class Checkpoint:
    """A checkpoint's metadata. `read_weights` returns its tensors."""

    files: Files
    table: dict[str, Any]
    """The variant that the weights belong to."""

    family: Family = field(default_factory=AddressFamily)
    model_type: str | None = None
    plugins: dict[str, str] = field(default_factory=dict)
    """The version of each package that the model was saved with."""

    transforms: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Sentences for the load report, about settings that are not applied."""

    imported_tensors: LazyTensors | None = None
    """The tensors of a single-file model, from its importer."""

    peft_files: Files | None = None
    """The repository of a PEFT adapter that applies to these weights."""

    def list_missing_plugins(self, registry: Registry) -> list[str]:
        """Return "name (version)" for each required plugin that is absent, disabled or broken."""
        available_names = [plugin.name for plugin in registry.plugins if plugin.enabled and not plugin.error]
        return [
            f"{name} ({version})"
            for name, version in self.plugins.items()
            if not any(is_same_package(name, available_name) for available_name in available_names)
        ]


def open_checkpoint(location: str, registry: Registry) -> Checkpoint:
    """Open a saved model, a transformers model, a PEFT adapter or a file that an importer reads.

    Raises:
        ZooError: If `location` holds none of these.
    """
    files = Files.open_location(location)
    if files.file_name or not files.find_file(PEFT_CONFIG):
        return _open_model(files, registry)
    has_base_weights = files.find_file(*WEIGHT_NAMES)
    checkpoint = _open_model(files, registry) if has_base_weights else _open_peft_base(files, registry)
    return replace(checkpoint, peft_files=files)


def _open_model(files: Files, registry: Registry) -> Checkpoint:
    if files.file_name:
        return _import_file(files, registry)
    if files.find_file(MANIFEST):
        return _open_saved_model(files)
    if not files.find_file(*WEIGHT_NAMES) and (name := _find_importable_file(files, registry)):
        return _import_file(files.select_file(name), registry)
    if not files.find_file(HUB_CONFIG):
        raise ZooError(f"{files} is not a model: it has neither {MANIFEST} nor {HUB_CONFIG}.")
    return _open_hub_model(files, registry)


def _open_saved_model(files: Files) -> Checkpoint:
    manifest = read_toml(files.fetch_file(MANIFEST))
    version = manifest.get("format")
    table = manifest.get("variant")
    plugins = manifest.get("plugins", {})
    transforms = manifest.get("transforms", [])
    if isinstance(version, int) and version > FORMAT:
        raise ZooError(f"{files} is saved in format {version}, and this gpt-zoo reads format {FORMAT}. Upgrade it.")
    if version != FORMAT or not isinstance(table, dict) or not isinstance(plugins, dict):
        raise ZooError(f"{files}: {MANIFEST} needs `format = {FORMAT}` and a table [variant].")
    if forbidden_keys := table.keys() & {"weights", "extends", "keep_layers"}:
        key = min(forbidden_keys)
        raise ZooError(f"{files}: {MANIFEST}: variant.{key} is not allowed, because a saved model is self-contained.")
    if not isinstance(transforms, list) or not all(map(_is_known_transform, transforms)):
        raise ZooError(f"{files}: {MANIFEST} lists transforms that this gpt-zoo does not know: {transforms}.")
    return Checkpoint(files, table, plugins=plugins, transforms=transforms)


def _is_known_transform(transform: object) -> bool:
    return isinstance(transform, dict) and transform.get("type") in TRANSFORM_TYPES


def _open_hub_model(files: Files, registry: Registry) -> Checkpoint:
    config = files.read_json(HUB_CONFIG)
    model_type = config.get("model_type")
    family_names = registry.list_names("family")
    if not isinstance(model_type, str) or model_type not in family_names:
        raise ZooError(
            f'{files}: no family reads the model type "{model_type}". Known: {", ".join(sorted(family_names))}. '
            f"docs/families.md shows how to write one.{registry.describe_unavailable_plugins()}"
        )
    family = registry.create_part("family", model_type)
    with add_error_context(f"{files}: {HUB_CONFIG}"):
        table = expand_dotted_keys(family.read_config(config, files))
        notes = family.list_load_notes(config, files)
    return Checkpoint(files, table, family, model_type, notes=notes)


def _open_peft_base(peft_files: Files, registry: Registry) -> Checkpoint:
    peft_config = peft_files.read_json(PEFT_CONFIG)
    base_location = peft_config.get("base_model_name_or_path")
    if not base_location or not isinstance(base_location, str):
        raise ZooError(f"{peft_files}: {PEFT_CONFIG} does not name a base model. Set its base_model_name_or_path.")
    if revision := peft_config.get("revision"):
        base_location += f"@{revision}"
    with add_error_context(f"the base model of {peft_files}"):
        base_files = Files.open_location(base_location)
        if not base_files.file_name and base_files.find_file(PEFT_CONFIG):
            raise ZooError(f"{base_files} has a PEFT adapter itself. Load and save it to merge that adapter.")
        checkpoint = _open_model(base_files, registry)
    tokenizer = checkpoint.table.get("tokenizer")
    if isinstance(tokenizer, dict) and "source" in tokenizer and peft_files.find_file("tokenizer.json", "merges.txt"):
        tokenizer["source"] = peft_files.location
    return checkpoint


def _find_importable_file(files: Files, registry: Registry) -> str | None:
    extensions = registry.list_names("importer")
    names = [name for name in files.list_names() if _get_extension(name) in extensions]
    if len(names) > 1:
        raise ZooError(
            f"{files} has several models: {format_truncated_list(names, 30)}. Name one, as in {files}/{names[0]}."
        )
    return names[0] if names else None


def _import_file(files: Files, registry: Registry) -> Checkpoint:
    extension = _get_extension(str(files.file_name))
    importer_names = registry.list_names("importer")
    if extension not in importer_names:
        descriptions = (text for extensions, text in UNSUPPORTED_FILE_TYPES.items() if extension in extensions)
        file_types = "".join(f"a .{name} file, " for name in importer_names)
        raise ZooError(
            f"{files} is {next(descriptions, 'a file of an unknown type')}. gpt-zoo opens {file_types}a directory with "
            f"{MANIFEST}, {HUB_CONFIG} or {PEFT_CONFIG}, a hub id or the name of a variant."
            f"{registry.describe_unavailable_plugins()}"
        )
    with add_error_context(str(files)):
        imported = registry.create_part("importer", extension).read_checkpoint(files, registry)
    return Checkpoint(
        files,
        expand_dotted_keys(imported.variant),
        imported.family or AddressFamily(),
        imported.model_type,
        transforms=list(imported.transforms),
        notes=list(imported.notes),
        imported_tensors=dict(imported.tensors),
    )


def _get_extension(file_name: str) -> str:
    return PurePosixPath(file_name).suffix.removeprefix(".").lower()
