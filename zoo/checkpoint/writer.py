"""Writes a model as a self-contained directory."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import tomlkit
from torch import Tensor

from zoo.checkpoint.input_paths import list_input_paths
from zoo.checkpoint.model_files import FORMAT, MANIFEST, MANIFEST_NAMES, SAFETENSORS_WEIGHTS, list_replaced_files
from zoo.checkpoint.repository import Files
from zoo.checkpoint.tensors import write_tensors
from zoo.config.variant import Variant
from zoo.errors import ZooError, format_truncated_list
from zoo.filesystem import check_output_is_not_input, write_atomically
from zoo.model.addresses import collect_weights
from zoo.model.assembly import build_meta_model
from zoo.model.transformer import Transformer


def save(model: Transformer, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write `model` atomically to a directory that `zoo.load` opens with no network and no registry file.

    Args:
        model: The model to save.
        folder: The output directory.
        overwrite: Whether the directory may have content. A model in it is replaced, and its other files stay.

    Raises:
        ZooError: If the directory is not empty and `overwrite` is false, or if a module was replaced by hand.
    """
    check_unedited(model)
    save_as(model, folder, model.tensors(), model.transforms, overwrite)


def save_as(
    model: Transformer,
    output_directory: str | Path,
    tensors: Mapping[str, Tensor] | Callable[[Path], None],
    transforms: list[dict[str, Any]],
    overwrite: bool = False,
) -> None:
    """Save the variant and tokenizer of `model` with other weights. No tensor of `model` is read.

    Args:
        model: Supplies the variant and the tokenizer.
        output_directory: As for `save`.
        tensors: The tensors by address, or a function that writes them to the safetensors path that it is passed.
        transforms: The manifest's transforms.
        overwrite: As for `save`.
    """
    if any(transform["type"] == "adapter" for transform in transforms):
        check_output_is_not_input(output_directory, list_input_paths(model.variant))
    with write_model_atomically(output_directory, overwrite) as directory:
        directory.mkdir()
        model.tokenizer.save(directory)
        if callable(tensors):
            tensors(directory / SAFETENSORS_WEIGHTS)
        else:
            write_tensors(directory, tensors)
        file_names = sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
        (directory / MANIFEST).write_text(_format_manifest(model, file_names, transforms), encoding="utf-8")


def write_model_atomically(output: str | Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Like `write_atomically`, and also deletes the files of the model that the output replaces."""

    def list_obsolete_files(old_directory: Path, new_directory: Path) -> list[str]:
        new_names = [path.name for path in new_directory.glob("*")]
        return list_replaced_files(Files(str(old_directory)), new_names)

    return write_atomically(
        output, overwrite=overwrite, manifest_names=MANIFEST_NAMES, list_obsolete_files=list_obsolete_files
    )


def check_unedited(model: Transformer) -> None:
    """Raise `ZooError` if a module or a shape was changed by hand, since only the variant describes a saved model."""
    expected_model = build_meta_model(Transformer, model.variant, model.registry)
    modules = dict(model.named_modules())
    replaced_names = [
        name for name, module in expected_model.named_modules() if not isinstance(modules.get(name), type(module))
    ]
    differing_shapes = _collect_shapes(model) ^ _collect_shapes(expected_model)
    if changed_names := replaced_names or sorted({address for address, _ in differing_shapes}):
        raise ZooError(
            f"{format_truncated_list(changed_names)} changed after assembly, so the model no longer matches its "
            "variant. Swap parts through zoo.load or zoo.build."
        )


def _collect_shapes(model: Transformer) -> set[tuple[str, tuple[int, ...]]]:
    return {(address, tuple(weight.shape)) for address, weight in collect_weights(model).items()}


def _format_manifest(model: Transformer, file_names: list[str], transforms: list[dict[str, Any]]) -> str:
    plugin_names = {config.plugin for config in model.variant.iterate_part_configs()}
    manifest = {
        "format": FORMAT,
        "files": file_names,
        "transforms": transforms,
        "plugins": {plugin.name: plugin.version for plugin in model.registry.plugins if plugin.name in plugin_names},
        "variant": _build_self_contained_table(model.variant),
    }
    try:
        return tomlkit.dumps(manifest)
    except TypeError as error:
        raise ZooError(f"an option has a value that TOML cannot store: {error}") from None


def _build_self_contained_table(variant: Variant) -> dict[str, Any]:
    table = variant.to_table()
    for name, option in variant["tokenizer"].signature.options.items():
        if option.is_location:
            table["tokenizer"][name] = "."
    return table
