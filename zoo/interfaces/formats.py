"""The base classes of the kinds that read and write other tools' model formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo.errors import ZooError
from zoo.interfaces.aliases import Files, Model


@dataclass(frozen=True)
class Fragment:
    """Values that fill only a region of a checkpoint tensor, such as one expert of a stacked matrix.

    Attributes:
        values: The values to store.
        shape: The shape of the whole checkpoint tensor.
        select: Returns the view of the whole tensor that `values` fill.
    """

    values: Tensor
    shape: tuple[int, ...]
    select: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Stored:
    """How a checkpoint stores one of a model's tensors.

    Attributes:
        names: The checkpoint tensors that hold it.
        read: Converts those tensors to the model's tensor. It raises `RuntimeError` for a wrong shape.
        write: Converts the model's tensor to one value for each of `names`.
        zeros: Whether a checkpoint may omit it, in which case it is zero.
        alternative: Another layout that is accepted when loading.
    """

    names: Sequence[str]
    read: Callable[[list[Tensor]], Tensor] = lambda tensors: tensors[0]
    write: Callable[[Tensor], Sequence[Tensor | Fragment]] = lambda tensor: [tensor]
    zeros: bool = False
    alternative: Stored | None = None


class Family:
    """Maps a hub model type's config and tensor names to a variant, in both directions. It has no forward pass.

    It is registered under the config's `model_type`. Most are a few tables on `zoo_plugins.families.HubFamily`.
    """

    example: Mapping[str, Any] = {}
    """The config of a tiny model, which `zoo check` tests it on."""

    prefix: str = ""
    """The prefix of tensor names that some checkpoints have and others omit."""

    optional: Sequence[str] = ()
    """Glob patterns, such as "h.*.attn.bias", for checkpoint tensors that are not weights and are ignored."""

    skipped: Sequence[str] = ()
    """Glob patterns for weights outside the text model, such as a vision encoder. `load_report` lists the matches."""

    aliases: Mapping[str, str] = {}
    """Other names under which a checkpoint may hold a tensor, each with its main name."""

    export_types: Sequence[str] | None = None
    """The model types to export as instead of this one, if the family loads only a part of its checkpoints."""

    def read_config(self, config: dict[str, Any], files: Files | None) -> dict[str, Any]:
        """Return the variant's table for `config`. Its keys may be dotted.

        Args:
            config: The content of config.json.
            files: The checkpoint's files, or None if only the architecture is needed.

        Raises:
            ZooError: If a value changes the computation and has no key in the variant.
        """
        raise NotImplementedError

    def write_config(self, model: Model) -> dict[str, Any]:
        """Return the closest config to `model`. Export reads it back, and fails unless that gives the same model."""
        raise NotImplementedError

    def stored(self, address: str, model: Model) -> Stored:
        """Return how a checkpoint stores the tensor that `model` has at `address`."""
        raise NotImplementedError

    def rename_tensor(self, name: str) -> str:
        """Return the name that `stored` uses for the checkpoint tensor `name`."""
        return name

    def list_load_notes(self, config: dict[str, Any], files: Files) -> list[str]:
        """Return a sentence for `load_report` about each setting of the checkpoint that is not applied."""
        return []

    def build_state_dict(self, tensors: Mapping[str, Tensor], model: Model) -> dict[str, Tensor]:
        """Convert `tensors`, keyed by their address in `model`, to a checkpoint's names and layouts.

        Raises:
            ZooError: If two tensors are stored under one name.
        """
        state_dict: dict[str, Tensor] = {}
        for address, tensor in tensors.items():
            stored = self.stored(address, model)
            for name, value in zip(stored.names, stored.write(tensor.detach()), strict=True):
                if isinstance(value, Fragment):
                    if name not in state_dict:
                        state_dict[name] = value.values.new_zeros(value.shape)
                    region = value.select(state_dict[name])
                    region.copy_(value.values.reshape(region.shape))
                elif name in state_dict:
                    raise ZooError(f"two tensors are both stored as {name}.")
                else:
                    state_dict[name] = value
        return state_dict


class Exporter:
    """Writes a model in another tool's format, or raises `ZooError` and names the part that the format lacks.

    It leaves the model unchanged, and never writes a different architecture.
    """

    accepts_quantized_weights: bool = False
    """Whether `write` receives `zoo.Packed` weights as they are. Otherwise they are converted to floats first."""

    exports_adapters: bool = False
    """Whether it writes only the result of LoRA training, so that `zoo check` must give it a model that had some."""

    def write(self, model: Model, path: Path) -> None:
        """Create a file or a directory at `path`, a temporary path that is moved to the destination afterwards."""
        raise NotImplementedError
