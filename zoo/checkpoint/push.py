"""Uploads a saved model to the hub, with a model card that lists the plugins that it needs."""

import logging
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import tomlkit

from zoo.checkpoint.hub import HubFiles, translate_hub_errors
from zoo.checkpoint.model_files import MANIFEST, list_manifest_files, list_replaced_files
from zoo.checkpoint.repository import Files
from zoo.config.locations import is_hub_id
from zoo.errors import ZooError, format_truncated_list
from zoo.filesystem import read_text, read_toml, recover_interrupted_write
from zoo.registry.plugins import BUILTIN_PACKAGE

MODEL_CARD = "README.md"


def push(folder: str | Path, hub_id: str, *, public: bool = False, overwrite: bool = False) -> str:
    """Upload a saved model's files, and no other file of its directory, in one commit.

    Args:
        folder: The directory of the saved model.
        hub_id: The repository, which is created if it does not exist.
        public: Whether the repository may be public. The visibility of an existing repository is never changed.
        overwrite: Whether to replace the model and the model card that the repository already has.

    Returns:
        The repository's URL.

    Raises:
        ZooError: If the repository is public and `public` is false, if it has a model and `overwrite` is false,
            or if the hub rejects the upload.
    """
    directory = Path(folder).expanduser()
    uploads: dict[str, Path | bytes] = dict(_collect_uploads(directory))
    manifest = read_toml(directory / MANIFEST)
    _check_adapter_base(directory, manifest)
    if _remove_local_paths(manifest):
        uploads[MANIFEST] = tomlkit.dumps(manifest).encode()
    with translate_hub_errors(hub_id, is_upload=True):
        url = hub.create_repo(hub_id, private=not public, exist_ok=True)
        repository = hub.model_info(url.repo_id)
        if not repository.private and not public:
            raise ZooError(
                f"{hub_id} already exists and is public. Pass --public (public=True) to publish the model there, "
                "or choose another id."
            )
        uploads[MODEL_CARD] = _build_model_card(directory, url.repo_id, manifest).encode()
        existing_names = {file.rfilename for file in repository.siblings or ()}
        replaced_names = existing_names & uploads.keys()
        if existing_names:
            replaced_names |= existing_names & {
                *list_replaced_files(HubFiles(f"{url.repo_id}@{repository.sha}"), uploads)
            }
        if replaced_names and not overwrite:
            raise ZooError(
                f"{hub_id} already has {format_truncated_list(sorted(replaced_names))}. "
                "Choose another id, or pass --overwrite (overwrite=True)."
            )
        additions = [hub.CommitOperationAdd(name, content) for name, content in uploads.items()]
        deletions = [hub.CommitOperationDelete(name) for name in sorted(replaced_names - uploads.keys())]
        hub.create_commit(
            url.repo_id, [*additions, *deletions], commit_message="Upload a gpt-zoo model", parent_commit=repository.sha
        )
    if public and repository.private:
        logging.getLogger("zoo").warning("%s was private and stays so. Change its visibility on the hub.", hub_id)
    return str(url)


def _collect_uploads(directory: Path) -> dict[str, Path]:
    if not directory.is_dir():
        raise ZooError(f"there is no directory {directory}.")
    recover_interrupted_write(directory)
    files = Files(str(directory))
    if not files.find_file(MANIFEST):
        raise ZooError(f"{directory} is not a saved model: it has no {MANIFEST}.")
    paths = {name: files.fetch_file(name) for name in list_manifest_files(files)}
    for name, path in paths.items():
        if not path.resolve().is_relative_to(directory.resolve()):
            raise ZooError(f"{directory}: {MANIFEST} lists {name}, which links outside the model's directory.")
    return paths


def _check_adapter_base(directory: Path, manifest: dict[str, Any]) -> None:
    for transform in manifest.get("transforms", []):
        if transform.get("type") == "adapter" and not is_hub_id(str(transform.get("base"))):
            raise ZooError(
                f"{directory} is an adapter for the local model {transform['base']}, so it would not load from the "
                f'hub. Merge it first: zoo.load("{directory}").save("merged").'
            )


def _remove_local_paths(manifest: dict[str, Any]) -> bool:
    """Delete the local base paths that merged adapters record, and return whether there were any."""
    transforms = [entry for entry in manifest.get("transforms", []) if "base" in entry and not is_hub_id(entry["base"])]
    for transform in transforms:
        del transform["base"]
    return bool(transforms)


def _build_model_card(directory: Path, hub_id: str, manifest: dict[str, Any]) -> str:
    """Return the directory's README.md, or a default header, followed by the instructions to run the model."""
    if (directory / MODEL_CARD).is_file():
        header = read_text(directory / MODEL_CARD)
    else:
        header = f"---\nlibrary_name: gpt-zoo\npipeline_tag: text-generation\n---\n\n# {hub_id}\n"
    plugins = {BUILTIN_PACKAGE: ""} | manifest.get("plugins", {})
    requirements = "".join(f"- `{name}` {version}\n" for name, version in plugins.items())
    return (
        f"{header}\n## Usage\n\nThe model was saved with these packages and plugins, and requires them:\n\n"
        f'{requirements}\n```\nzoo generate {hub_id} "Once upon a time"\n```\n\n'
        f"## Architecture\n\n````toml\n{tomlkit.dumps(manifest.get('variant', {}))}````\n"
    )
