"""Writes a model as one GGUF file."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

import zoo
from zoo.plugin_api import import_optional
from zoo_plugins.exporters.architecture_match import ArchitectureMatch, find_matching_architecture
from zoo_plugins.exporters.vocabulary import build_portable_tokenizer
from zoo_plugins.gguf.architecture import EMBEDDING_TENSOR, OUTPUT_TENSOR, Architecture, Metadata
from zoo_plugins.gguf.architectures import ARCHITECTURES, WINDOW_KEY
from zoo_plugins.gguf.conversions import Config
from zoo_plugins.gguf.rope import FACTOR_TENSORS, LONGROPE_FACTORS, TRAINED_LENGTH_KEY
from zoo_plugins.gguf.sampling import SAMPLING_KEYS
from zoo_plugins.gguf.tensor_data import BLOCK_BITS, BLOCK_SIZE
from zoo_plugins.gguf.vocabulary_writer import build_vocabulary_metadata

gguf = import_optional("gguf", "gguf")
logger = logging.getLogger("zoo")

Precision = Literal["float32", "float16", "bfloat16", "q8_0", "q4_0"]
TYPE_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
FLOAT32_MATRICES = ("position_embd.weight", "ssm_conv1d.weight", "shortconv.conv.weight")  # llama.cpp requires it.

# llama.cpp checks the type of each value, and a config may write these as integers.
FLOAT_KEY_SUFFIXES = ("epsilon", "scale", "softcapping", ".temp", "_p", "penalty_repeat")


class GGUFExporter(zoo.Exporter):
    """One file that llama.cpp runs, with the tokenizer and chat template. `precision` is that of its matrices."""

    def __init__(self, *, precision: Precision = "float32") -> None:
        self.precision = precision

    def write(self, model: zoo.Model, path: Path) -> None:
        family_names = model.registry.list_names("family")
        model_types = [
            architecture.model_type for architecture in ARCHITECTURES if architecture.model_type in family_names
        ]
        match = find_matching_architecture(model, "GGUF", dict.fromkeys(model_types), convert_config=_round_trip_config)
        architecture = _select_architecture(match.config)
        metadata = architecture.write_metadata(match.config)
        _warn_about_architecture(architecture, metadata)
        factor_tensors = {name: torch.tensor(metadata.pop(name)).float() for name in FACTOR_TENSORS if name in metadata}
        metadata = {f"{architecture.name}.{key}": value for key, value in metadata.items()}
        metadata |= _collect_sampling_defaults(model)
        model_name = Path(model.variant.name).name
        metadata |= build_vocabulary_metadata(build_portable_tokenizer(model), model.variant["vocab_size"], model_name)

        type_name = TYPE_NAMES[self.precision]
        writer = gguf.GGUFWriter(path, architecture.name)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if type_name == "F32" else f"MOSTLY_{type_name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            _add_metadata(writer, key, value)
        for name, tensor in [*_convert_tensors(model, match, architecture), *factor_tensors.items()]:
            is_head = name == OUTPUT_TENSOR or (name == EMBEDDING_TENSOR and model.head.tied)
            _add_tensor(writer, name, tensor, _select_type_name(name, tensor, type_name, is_head))
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        if self.precision != "float32":
            logger.warning("The matrices were rounded to %s.", self.precision)


def _select_architecture(config: Config) -> Architecture:
    candidates = (architecture for architecture in ARCHITECTURES if architecture.model_type == config["model_type"])
    return next(architecture for architecture in candidates if architecture.can_write(config))


def _round_trip_config(config: Config) -> Config:
    return _select_architecture(config).round_trip_config(config)


def _warn_about_architecture(architecture: Architecture, metadata: Metadata) -> None:
    if architecture.has_zero_block:
        logger.warning(
            "llama.cpp's llama architecture ignores a sliding window, so the file uses %s, which applies it. "
            "For the llama architecture, set context_length to the window, %d.",
            architecture.name,
            metadata[WINDOW_KEY],
        )
    if LONGROPE_FACTORS["long_factor"] in metadata:
        logger.warning(
            "llama.cpp selects LongRoPE's factors by its context size and not by the length of the sequence. "
            "For sequences of up to %d tokens, run it with that --ctx-size.",
            metadata[TRAINED_LENGTH_KEY],
        )


def _collect_sampling_defaults(model: zoo.Model) -> Metadata:
    generation = model.variant.generation
    if unsupported_names := sorted(generation.keys() - {*SAMPLING_KEYS, "stop_tokens"}):
        logger.warning("GGUF cannot hold the generation defaults %s.", ", ".join(unsupported_names))
    return {key: generation[name] for name, key in SAMPLING_KEYS.items() if generation.get(name) is not None}


def _convert_tensors(
    model: zoo.Model, match: ArchitectureMatch, architecture: Architecture
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in match.family.build_state_dict(match.tensors(model), match.outline).items():
        gguf_name, conversions = architecture.map_tensor(name.removeprefix(match.family.prefix))
        for conversion in conversions:
            tensor = conversion.to_gguf(tensor, match.config)
        yield gguf_name, tensor
        if architecture.has_zero_block and gguf_name.startswith("blk.0."):
            yield gguf_name.replace("0", str(len(model.get_blocks())), 1), torch.zeros_like(tensor)
        if gguf_name == EMBEDDING_TENSOR and model.head.tied and not architecture.supports_tied_head:
            yield OUTPUT_TENSOR, tensor


def _select_type_name(name: str, tensor: Tensor, matrix_type_name: str, is_head: bool) -> str:
    if tensor.ndim != 2 or name.endswith(FLOAT32_MATRICES):
        return "F32"
    if matrix_type_name in BLOCK_BITS and tensor.shape[1] % BLOCK_SIZE:
        return "F16"
    if matrix_type_name == "Q4_0" and is_head:  # llama-quantize also gives the head more bits.
        return "Q8_0"
    return matrix_type_name


def _add_tensor(writer: Any, name: str, tensor: Tensor, type_name: str) -> None:
    values = tensor.float().contiguous()
    if type_name == "F16" and values.abs().max() > torch.finfo(torch.float16).max:
        raise zoo.ZooError(f'{name} has values beyond the range of float16. Use precision="bfloat16".')
    tensor_type = gguf.GGMLQuantizationType[type_name]
    writer.add_tensor(name, gguf.quantize(values.numpy(), tensor_type), raw_dtype=tensor_type)


def _add_metadata(writer: Any, key: str, value: Any) -> None:
    if isinstance(value, list):
        writer.add_array(key, value)
    elif isinstance(value, str):
        writer.add_string(key, value)
    elif isinstance(value, bool):
        writer.add_bool(key, value)
    elif isinstance(value, float) or key.endswith(FLOAT_KEY_SUFFIXES):
        writer.add_float32(key, value)
    else:
        writer.add_uint32(key, value)
