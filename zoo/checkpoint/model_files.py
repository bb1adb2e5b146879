"""The names of the files that make up a model, in gpt-zoo's format and in transformers'."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from zoo.checkpoint.repository import Files
from zoo.errors import ZooError
from zoo.filesystem import read_toml

MANIFEST = "zoo.toml"
FORMAT = 1
HUB_CONFIG = "config.json"
PEFT_CONFIG = "adapter_config.json"
MANIFEST_NAMES = (MANIFEST, HUB_CONFIG, PEFT_CONFIG)

SAFETENSORS_WEIGHTS = "model.safetensors"
PICKLE_WEIGHTS = "pytorch_model.bin"
SHARD_INDEX_SUFFIX = ".index.json"
WEIGHT_NAMES = tuple(
    name + suffix for name in (SAFETENSORS_WEIGHTS, PICKLE_WEIGHTS) for suffix in ("", SHARD_INDEX_SUFFIX)
)

PEFT_PATTERNS = (PEFT_CONFIG, "adapter_model.safetensors", "adapter_model.bin")
HUB_MODEL_PATTERNS = (
    HUB_CONFIG,
    "generation_config.json",
    *WEIGHT_NAMES,
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "source.spm",
    "target.spm",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)


def list_manifest_files(files: Files) -> list[str]:
    """Return the manifest's name and the names that it lists, all of which lie inside the repository."""
    names = read_toml(files.fetch_file(MANIFEST)).get("files", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ZooError(f"{files}: {MANIFEST}: `files` must be a list of file names, got {names!r}.")
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ZooError(f"{files}: {MANIFEST} lists {name}, which lies outside the model's directory.")
    return [MANIFEST, *names]


def list_model_files(files: Files) -> list[str]:
    """Return the names of the files that belong to the repository's model, and not those that a user added."""
    if files.file_name:
        return [files.file_name]
    patterns: list[str] = []
    if files.find_file(PEFT_CONFIG):
        patterns += PEFT_PATTERNS
    if files.find_file(HUB_CONFIG) and files.find_file(*WEIGHT_NAMES) and "model_type" in files.read_json(HUB_CONFIG):
        patterns += HUB_MODEL_PATTERNS
    names = [name for name in files.list_names() if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return names + list_manifest_files(files) if files.find_file(MANIFEST) else names


def list_replaced_files(files: Files, new_names: Collection[str]) -> list[str]:
    """Return the names of the files that become stale when the files `new_names` are written into the repository.

    A complete model replaces the previous one. Any other output, such as a PEFT adapter, leaves it in place.
    """
    if MANIFEST not in new_names and HUB_CONFIG not in new_names:
        return []
    try:
        return list_model_files(files)
    except ZooError:  # A damaged model can be overwritten, and its manifest is unusable for finding its files.
        return [MANIFEST] if files.find_file(MANIFEST) else []
