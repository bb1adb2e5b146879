"""Opens a GGUF file as a checkpoint of the family that its architecture corresponds to."""

import re
from functools import partial
from typing import Any

from torch import Tensor

import zoo
from zoo_plugins.gguf.architecture import EMBEDDING_TENSOR, Architecture, Metadata
from zoo_plugins.gguf.architectures import ARCHITECTURES, KV_HEADS_KEY
from zoo_plugins.gguf.conversions import Config
from zoo_plugins.gguf.header import Header, TensorInfo, read_header
from zoo_plugins.gguf.rope import FACTOR_TENSORS
from zoo_plugins.gguf.sampling import SAMPLING_KEYS, SAMPLING_PREFIX
from zoo_plugins.gguf.tensor_data import (
    BLOCK_BITS,
    QuantizedBlocks,
    compute_byte_count,
    get_type_name,
    pack_rearranged_blocks,
    read_floats,
    read_tensor,
)
from zoo_plugins.gguf.vocabulary_reader import find_unsupported_feature

SHARD_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)

# Keys that do not affect the logits, or that only repeat what other keys and the tensors say.
REDUNDANT_KEYS = ("vocab_size", KV_HEADS_KEY, "expert_feed_forward_length", "attention.layer_norm_epsilon")

# Keys that change the logits unless they have this value, if an architecture's table does not read them.
NEUTRAL_VALUES = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.sliding_window": 0,
    "attn_logit_softcapping": 0,
    "embedding_scale": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "final_logit_softcapping": 0,
    "logit_scale": 0,
    "residual_scale": 0,
    "rope.scaling.finetuned": True,
    "rope.scaling.yarn_log_multiplier": 0,
    "use_parallel_residual": False,
    **dict.fromkeys(FACTOR_TENSORS),
}


class GGUFImporter(zoo.Importer):
    """A file for llama.cpp. Q4_0 and Q8_0 matrices stay quantized, and other types are widened exactly."""

    def read_checkpoint(self, files: zoo.Files, registry: zoo.Registry) -> zoo.ImportedCheckpoint:
        header = _read_shards(files)
        tensors = dict(header.tensors)
        prefix = f"{header.metadata.get('general.architecture')}."
        metadata = {key.removeprefix(prefix): value for key, value in header.metadata.items() if key.startswith(prefix)}
        try:
            architecture = _select_architecture(header.metadata.get("general.architecture"), metadata)
            _check_tensors(tensors)
            for name in tensors.keys() & FACTOR_TENSORS:
                metadata[name] = read_floats(read_tensor(tensors.pop(name))).tolist()
            block_count = metadata.get("block_count", 0)
            if block_count > len(tensors):
                raise zoo.ZooError(f"block_count is {block_count}, but the file has only {len(tensors)} tensors.")
            config = architecture.pop_config(metadata) | architecture.infer_tensor_config(tensors)
        except (KeyError, RuntimeError, TypeError, ZeroDivisionError) as error:
            raise zoo.ZooError(f"a metadata value is missing or invalid: {error!r}.") from None
        config["vocab_size"] = tensors[EMBEDDING_TENSOR].shape[0]
        notes = _check_unread_keys(metadata, architecture)

        family = registry.create_part("family", architecture.model_type)
        variant = family.read_config(config, None)
        variant["tokenizer"] = {"type": "gguf", "source": "."}
        if unsupported_feature := find_unsupported_feature(header.metadata):
            variant["tokenizer"] = {"type": "ids"}
            notes.append(f"{unsupported_feature}, so the model takes only token ids until you set `tokenizer`")
        variant["generation"] = {
            name: header.metadata[key] for name, key in SAMPLING_KEYS.items() if key in header.metadata
        }
        sampling_keys = {key for key in header.metadata if key.startswith(SAMPLING_PREFIX)}
        notes += [f"the setting {key} is not applied" for key in sorted(sampling_keys - {*SAMPLING_KEYS.values()})]

        # A block after the decoder's layers is either zero, or predicts further tokens.
        extra_blocks = [f"blk.{index}.*" for index in range(config.get("num_hidden_layers", block_count), block_count)]
        is_quantized = any(get_type_name(info) in BLOCK_BITS for info in tensors.values())
        return zoo.ImportedCheckpoint(
            variant,
            {name: partial(read_tensor, info) for name, info in tensors.items()},
            _GGUFFamily(architecture, family, config, extra_blocks),
            model_type=architecture.model_type,
            transforms=[{"type": "quantized", "method": "gguf"}] if is_quantized else [],
            notes=notes,
        )


class _GGUFFamily(zoo.Family):
    """Composes a family's tensor layouts with an architecture's conversions."""

    def __init__(self, architecture: Architecture, family: zoo.Family, config: Config, extra_blocks: list[str]) -> None:
        self.architecture = architecture
        self.family = family
        self.config = config
        self.optional = extra_blocks
        self.skipped = () if architecture.has_zero_block else extra_blocks
        self._packable_addresses: set[str] | None = None

    def stored(self, address: str, model: zoo.Model) -> zoo.Stored:
        layout = self.family.stored(address, model)
        entries = [self.architecture.map_tensor(name.removeprefix(self.family.prefix)) for name in layout.names]
        is_packable = address in self._find_packable_addresses(model)

        def rearrange_tensors(tensors: list[Tensor]) -> Tensor:
            converted_tensors = []
            for tensor, (_, conversions) in zip(tensors, entries, strict=True):
                for conversion in reversed(conversions):
                    tensor = conversion.from_gguf(tensor, self.config)
                converted_tensors.append(tensor)
            return layout.read(converted_tensors)

        def read_weight(sources: list[Any]) -> Any:
            if is_packable and all(isinstance(source, QuantizedBlocks) for source in sources):
                packed = pack_rearranged_blocks(sources, rearrange_tensors)
                if packed is not None:
                    return packed
            return rearrange_tensors([read_floats(source) for source in sources])

        return zoo.Stored([name for name, _ in entries], read_weight)

    def _find_packable_addresses(self, model: zoo.Model) -> set[str]:
        if self._packable_addresses is None:
            modules = ["embedding", "head.out", *model.linear_layers()]
            self._packable_addresses = {f"{address}.weight" for address in modules}
        return self._packable_addresses


def _read_shards(files: zoo.Files) -> Header:
    """Return the metadata of the file, and the tensors of all files if llama-gguf-split has split the model."""
    file_name = str(files.file_name)
    header = read_header(files.fetch_file(file_name))
    shard_count = header.metadata.get("split.count", 0)
    if shard_count in (0, 1):
        return header
    suffix = SHARD_SUFFIX.search(file_name)
    if not suffix or header.metadata.get("split.no") or int(suffix[1]) != shard_count:
        raise zoo.ZooError(f"it is one of {shard_count} shards. Open the one whose name has -00001-of-.")
    tensors = dict(header.tensors)
    for number in range(2, shard_count + 1):
        shard_name = f"{file_name[: suffix.start()]}-{number:05}-of-{shard_count:05}{suffix[2]}"
        tensors |= read_header(files.fetch_file(shard_name)).tensors
    return Header(header.metadata, tensors)


def _select_architecture(name: object, metadata: Metadata) -> Architecture:
    for architecture in ARCHITECTURES:
        if architecture.name == name and architecture.can_read(metadata):
            return architecture
    supported_names = sorted({architecture.name for architecture in ARCHITECTURES})
    if name in supported_names:
        raise zoo.ZooError(f'this configuration of the GGUF architecture "{name}" is not supported.')
    raise zoo.ZooError(f'the GGUF architecture "{name}" is not supported. Supported: {", ".join(supported_names)}.')


def _check_tensors(tensors: dict[str, TensorInfo]) -> None:
    if EMBEDDING_TENSOR not in tensors:
        raise zoo.ZooError(f"it has no tensor {EMBEDDING_TENSOR}, so it is a vocabulary or an adapter and not a model.")
    for name, info in tensors.items():
        if info.offset + compute_byte_count(info) > info.path.stat().st_size:
            raise zoo.ZooError(f"it is truncated: {name} extends past its end. Download or copy it again.")


def _check_unread_keys(metadata: Metadata, architecture: Architecture) -> list[str]:
    """Raise `ZooError` for a key that is known to change the logits, and return a note for each unknown key."""
    notes = []
    for key, value in metadata.items():
        if key in NEUTRAL_VALUES and value != NEUTRAL_VALUES[key]:
            raise zoo.ZooError(f"{architecture.name}.{key} is {value}, which is not implemented.")
        if key not in NEUTRAL_VALUES and key not in REDUNDANT_KEYS:
            notes.append(f"the metadata key {architecture.name}.{key} is unknown, and is not applied")
    return notes
