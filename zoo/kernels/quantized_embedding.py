"""Looks up rows of a quantized matrix, in the layout that `zoo.Packed` describes."""

import torch
from torch import Tensor

from zoo.kernels.builder import F32, I32, I64, KernelBuilder, Pointer, Value
from zoo.kernels.compiler import check_indices, compile_kernel, launch_kernel
from zoo.kernels.quantized_gemm import GROUP_SIZE, PANEL_SIZE, QuantizationScheme, decode_parameters


def compute_quantized_embedding(indices: Tensor, words: Tensor, row_count: int, scheme: QuantizationScheme) -> Tensor:
    """Return the float32 rows at the int64 `indices`, each padded to whole groups.

    Raises:
        IndexError: If an index is negative, or not below `row_count`.
    """
    flat_indices = indices.flatten().contiguous()
    group_count = words.shape[1]
    output = torch.empty((*indices.shape, group_count * GROUP_SIZE), dtype=torch.float32, device=words.device)
    check_indices(flat_indices, row_count)
    kernel = compile_kernel(emit_quantized_embedding, 5, scheme=scheme)
    launch_kernel(kernel, flat_indices, words, output, len(flat_indices), group_count)
    return output


def emit_quantized_embedding(builder: KernelBuilder, *arguments: Value, scheme: QuantizationScheme) -> None:
    """Emit the kernel, which expands one word of codes at a time."""
    indices_address, words_address, output_address, index_count, group_count = arguments
    codes_per_word = 32 // scheme.bits
    code_word_count = GROUP_SIZE // codes_per_word
    words_per_scale = scheme.inputs_per_scale // codes_per_word
    bit_offsets = [16 * (code % 2) + scheme.bits * (code // 2) for code in range(codes_per_word)]

    for item in builder.parallel_range(index_count * group_count):
        row = Pointer(indices_address, I64)[item // group_count]
        group_index = row // PANEL_SIZE * group_count + item % group_count
        words = Pointer(words_address, I32) + (group_index * (code_word_count + 1) * PANEL_SIZE + row % PANEL_SIZE)
        parameters = words[code_word_count * PANEL_SIZE].broadcast_to(codes_per_word)
        for scale_index in range(GROUP_SIZE // scheme.inputs_per_scale):
            scale, minimum = decode_parameters(parameters, scheme, scale_index)
            for word_index in builder.serial_range(scale_index * words_per_scale, (scale_index + 1) * words_per_scale):
                word = words[word_index * PANEL_SIZE].broadcast_to(codes_per_word)
                codes = (word >> builder.create_constant(bit_offsets, I32)) & (2**scheme.bits - 1)
                first_column = item * GROUP_SIZE + word_index * codes_per_word
                Pointer(output_address, F32)[first_column] = codes.convert_to(F32) * scale + minimum
