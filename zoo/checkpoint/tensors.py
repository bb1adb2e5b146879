"""Reads and writes a checkpoint's tensors, under the names that they have in its files."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from zoo.checkpoint.model_files import PICKLE_WEIGHTS, SAFETENSORS_WEIGHTS, SHARD_INDEX_SUFFIX
from zoo.checkpoint.repository import Files
from zoo.errors import ZooError
from zoo.quantization.compact_weight import CompactWeight

LazyTensors = dict[str, Callable[[], Tensor]]
"""A function for each tensor. Every call reads the tensor again, so the caller owns the result."""


def open_tensors(
    files: Files, allow_pickle: bool = False, names: tuple[str, str] = (SAFETENSORS_WEIGHTS, PICKLE_WEIGHTS)
) -> LazyTensors:
    """Return a repository's tensors, of which none is read yet unless they are in a pickle.

    Args:
        files: The repository.
        allow_pickle: Whether a pickle may be read if there is no safetensors file.
        names: The names of the safetensors file and of the pickle. Either may be split into shards.
    """
    safetensors_name, pickle_name = names
    if name := files.find_file(safetensors_name, safetensors_name + SHARD_INDEX_SUFFIX):
        return _open_shards(files, name, _open_safetensors)
    name = files.find_file(pickle_name, pickle_name + SHARD_INDEX_SUFFIX)
    if name is None:
        return _open_safetensors(files.fetch_file(safetensors_name))  # Reports whether it is absent or only not cached.
    if converted_files := files.find_safetensors_conversion():
        return open_tensors(converted_files, allow_pickle, names)
    if not allow_pickle:
        raise ZooError(
            f"{files} has its weights only as a pickle ({name}), a format that can contain code. "
            "To read only its tensors, pass --allow-pickle (allow_pickle=True)."
        )
    return _open_shards(files, name, _open_pickle)


def write_tensors(directory: Path, tensors: Mapping[str, Tensor], name: str = SAFETENSORS_WEIGHTS) -> None:
    """Write `tensors` to the safetensors file `name` in `directory`. Raises `OSError` if the disk is full."""
    path = directory / name
    contiguous_tensors = {key: _prepare_for_writing(tensor) for key, tensor in tensors.items()}
    try:
        save_file(contiguous_tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(directory.stat().st_mode & 0o666)  # safetensors makes the file readable only by its owner.


def _prepare_for_writing(tensor: Tensor) -> Tensor:
    stored_tensor = tensor.stored if isinstance(tensor, CompactWeight) else tensor
    return stored_tensor.detach().contiguous().cpu()


def _open_shards(files: Files, name: str, open_shard: Callable[[Path], LazyTensors]) -> LazyTensors:
    if not name.endswith(SHARD_INDEX_SUFFIX):
        return open_shard(files.fetch_file(name))
    tensors: LazyTensors = {}
    for shard_name in sorted(set(files.read_json(name).get("weight_map", {}).values())):
        if Path(shard_name).name != shard_name:
            raise ZooError(f"{files}: {name} names the shard {shard_name}, which is not in the same directory.")
        tensors |= open_shard(files.fetch_file(shard_name))
    return tensors


def _open_safetensors(path: Path) -> LazyTensors:
    try:
        file_identity = _get_file_identity(path)
        names = safe_open(path, "pt").keys()
    except SafetensorError as error:
        raise ZooError(f"{path} is truncated or damaged ({error}). Delete it, and download or copy it again.") from None
    except OSError as error:
        raise ZooError(f"cannot read {path}: {error.strerror or error}.") from None
    return {name: partial(_map_tensor, path, name, file_identity) for name in names}


def _map_tensor(path: Path, name: str, file_identity: tuple[int, int]) -> Tensor:
    """Give each tensor its own mapping, which is freed with it. A shared one would keep all weights resident."""
    try:
        tensor = safe_open(path, "pt").get_tensor(name)
        if _get_file_identity(path) == file_identity:
            return tensor
    except SafetensorError, OSError:
        pass
    raise ZooError(f"{path} was replaced while it was being read. Load the model again.")


def _get_file_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _open_pickle(path: Path) -> LazyTensors:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, EOFError, OSError:
        tensors = None
    if not isinstance(tensors, Mapping) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ZooError(f"{path} is damaged, or holds more than named tensors. It was not loaded.")
    return {name: tensor.clone for name, tensor in tensors.items()}
