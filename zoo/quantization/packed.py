"""`Packed`: a quantized matrix that takes the place of a layer's `weight`."""

import copy
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from zoo.errors import ZooError
from zoo.hardware import prefer_huge_pages
from zoo.kernels.compiler import can_use_cpu_kernel
from zoo.kernels.linear import compute_linear
from zoo.kernels.quantized_embedding import compute_quantized_embedding
from zoo.kernels.quantized_gemm import BLOCK_SIZE, GROUP_SIZE, PANEL_SIZE, QuantizationScheme, compute_quantized_gemm
from zoo.kernels.vector_math import STORAGE_TYPES
lazy from zoo.kernels.cuda_quantized_gemm import compute_cuda_quantized_gemm
lazy from zoo.kernels.cuda_target import can_use_cuda_kernel

SUPPORTED_BITS = (1, 2, 4, 8)
CHUNK_ELEMENTS = 2**18  # Weights that are converted at a time, so that the temporaries stay in the CPU's cache.


def _apply_to_dequantized(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(self: Packed, *others: Any) -> Any:
        weight = self.dequantize_rows()
        return function(*others, weight) if reflected else function(weight, *others)

    return apply_operator


class Packed(nn.Module):
    """A quantized weight matrix of shape `[out_features, in_features]`.

    Each weight is an unsigned integer code of `bits` bits. In the default, affine scheme, it stands for
    `minimum + scale * code`, with a bfloat16 minimum and scale for each output and group of 64 inputs. In the
    symmetric scheme of GGUF's Q4_0 and Q8_0, it stands for `scale * (code - 2 ** (bits - 1))`, with a float16 scale
    for each output and block of 32 inputs.

    Code that reads it as a tensor, as in `x @ weight.T`, gets the dequantized values.

    Attributes:
        words: int32 `[out_features / 32, groups, 2 * bits + 1, 32]`, where the first and last axes together index
            the output. The third axis has a group's codes, with even inputs in the low half of each word and odd
            inputs in the high half, followed by one word with the group's two 16-bit parameters.
        shift: The bias correction, which is added to a linear layer's output to cancel the mean rounding error.
        block_size: Present only in the symmetric scheme, and marks that scheme in a checkpoint.
        input_bits: Present only if a linear layer's input is rounded to 8 bits.
        down: With `up`, an optional unmerged LoRA adapter: `up @ down` is added to the quantized values.
        up: `[out_features, rank]`, where `down` is `[rank, in_features]`.
    """

    words: Tensor
    shift: Tensor
    input_bits: Tensor | None
    down: Tensor | None
    up: Tensor | None

    def __init__(self, out_features: int, in_features: int, bits: int, *, symmetric: bool = False) -> None:
        if bits not in SUPPORTED_BITS:
            raise ZooError(f"bits must be one of {SUPPORTED_BITS}, got {bits}.")
        super().__init__()
        self.shape = torch.Size([out_features, in_features])
        self.bits = bits
        self.symmetric = symmetric
        panel_count = math.ceil(out_features / PANEL_SIZE)
        group_count = math.ceil(in_features / GROUP_SIZE)
        self.register_buffer(
            "words", torch.empty(panel_count, group_count, 2 * bits + 1, PANEL_SIZE, dtype=torch.int32)
        )
        prefer_huge_pages(self.words)
        self.register_buffer("shift", torch.zeros(panel_count * PANEL_SIZE))
        self.register_buffer("input_bits", None)
        self.register_buffer("down", None)
        self.register_buffer("up", None)
        if symmetric:
            self.register_buffer("block_size", torch.tensor([BLOCK_SIZE], dtype=torch.int32))

    @classmethod
    def nearest(cls, weight: Tensor, bits: int) -> Packed:
        """Quantize `weight` by round-to-nearest, in the affine scheme.

        Raises:
            ZooError: `bits` is not 1, 2, 4 or 8.
        """
        packed = cls(weight.shape[0], weight.shape[1], bits)
        for rows in packed._split_rows():
            groups = cls.split_into_groups(weight[rows].detach().float().cpu())
            scale, minimum = cls.compute_quantization_params(groups, bits)
            codes = (groups - minimum).div_(scale).round_().clamp_(0, 2**bits - 1)
            packed.pack_codes(codes, scale, minimum, rows.start)
        return packed

    @classmethod
    def from_blocks(cls, codes: Tensor, scales: Tensor, bits: int) -> Packed:
        """Return the matrix `codes * scales` exactly, in the symmetric scheme.

        Args:
            codes: Signed integers of `bits` bits, `[out_features, in_features]`.
            scales: float16 `[out_features, in_features / 32]`.
            bits: The width of a code.
        """
        packed = cls(codes.shape[0], codes.shape[1], bits, symmetric=True)
        for rows in packed._split_rows():
            unsigned_codes = cls.split_into_groups(codes[rows].to(torch.int16)) + 2 ** (bits - 1)
            scale_pairs = F.pad(scales[rows].half(), (0, scales.shape[1] % 2)).unflatten(1, (-1, 2))
            packed._write_words(unsigned_codes, scale_pairs, rows.start)
        return packed

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], shape: torch.Size) -> Packed:
        """Return the matrix whose `state_dict` is `state`.

        Raises:
            ZooError: The tensors do not describe a matrix of this `shape`.
        """
        try:
            bits = (state["words"].shape[2] - 1) // 2
            packed = cls(shape[0], shape[1], bits, symmetric="block_size" in state)
            if "input_bits" in state:
                packed.enable_int8_activations()
            if "down" in state:
                rank = len(state["down"])
                packed = packed.attach_adapter(torch.empty(rank, shape[1]), torch.empty(shape[0], rank))
            packed.load_state_dict(state)
        except KeyError, IndexError, RuntimeError, ZooError:
            raise ZooError(f"the quantized tensor does not have the shape {list(shape)} of its config.") from None
        return packed

    def enable_int8_activations(self) -> None:
        """Round a linear layer's input to 8 bits, which is less precise and faster on most CPUs."""
        self.input_bits = torch.tensor([8], dtype=torch.int32, device=self.device)

    def attach_adapter(self, down: Tensor, up: Tensor) -> Packed:
        """Return this matrix plus `up @ down`, as a new `Packed` that shares the codes."""
        down, up = (factor.detach().to(self.device, self.dtype) for factor in (down, up))
        adapted = copy.copy(self)
        adapted._buffers = dict(self._buffers)
        adapted.down = down if self.down is None else torch.cat([self.down, down])
        adapted.up = up if self.up is None else torch.cat([self.up, up], 1)
        return adapted

    def to_blocks(self) -> tuple[Tensor, Tensor]:
        """Return the int8 codes and float16 scales that `from_blocks` takes. Only for the symmetric scheme."""
        if not self.symmetric or self.down is not None:
            raise ZooError("to_blocks requires a weight in the symmetric scheme, with no adapter.")
        out_features, in_features = self.shape
        codes, parameters = self._read_words(torch.arange(out_features, device=self.device))
        signed_codes = (codes.flatten(1)[:, :in_features] - 2 ** (self.bits - 1)).to(torch.int8)
        return signed_codes, parameters.view(torch.float16).flatten(1)[:, : math.ceil(in_features / BLOCK_SIZE)]

    @staticmethod
    def split_into_groups(weight: Tensor) -> Tensor:
        """Reshape `[outputs, inputs]` to `[outputs, groups, 64]`, padding the last group with zeros."""
        padding = -weight.shape[1] % GROUP_SIZE
        padded = F.pad(weight, (0, padding)) if padding else weight
        return padded.unflatten(1, (-1, GROUP_SIZE))

    @staticmethod
    def compute_quantization_params(groups: Tensor, bits: int) -> tuple[Tensor, Tensor]:
        """Return the scale and minimum, rounded as they are stored, whose codes span the last axis of `groups`."""
        minimum = groups.amin(-1, keepdim=True).bfloat16().float()
        scale = (groups.amax(-1, keepdim=True) - minimum).abs() / (2**bits - 1)
        return scale.clamp(min=1e-30).bfloat16().float(), minimum

    def pack_codes(self, codes: Tensor, scale: Tensor, minimum: Tensor, first_output: int = 0) -> None:
        """Store affine `codes` `[outputs, groups, 64]` from `first_output` on, which must be a multiple of 32."""
        self._write_words(codes, torch.cat([minimum, scale], -1).bfloat16(), first_output)

    @torch.no_grad()
    def apply_bias_correction(self, weight: Tensor, mean_input: Tensor) -> None:
        """Set `shift` so that `mean_input` gives the same output as with the original `weight`."""
        expected = F.linear(mean_input.to(weight.dtype), weight)
        self.shift[: len(weight)] += expected - self.apply_linear(mean_input.float())

    def dequantize_rows(self, outputs: Tensor | None = None) -> Tensor:
        """Return the float weights of the rows with the indices `outputs`, or of all rows."""
        if outputs is None:
            outputs = torch.arange(self.shape[0], device=self.device)
        codes, parameters = self._read_words(outputs)
        if self.symmetric:
            scales = parameters.view(torch.float16).float()[..., None]
            weights = (scales * (codes.unflatten(-1, (2, BLOCK_SIZE)) - 2 ** (self.bits - 1))).flatten(-2)
        else:
            minimum, scale = parameters.view(torch.bfloat16).float().split(1, -1)
            weights = minimum + scale * codes
        weights = weights.flatten(-2)[..., : self.shape[1]].to(self.dtype)
        if self.up is None or self.down is None:
            return weights
        return weights + self.up[outputs] @ self.down

    def apply_linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `F.linear(x, self, bias)`, including the bias correction."""
        out_features, in_features = self.shape
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            output = _QuantizedLinear.apply(x, self)
            return output if bias is None else output + bias
        words, shift = self._buffers["words"], self._buffers["shift"]  # Faster than attribute access.
        assert words is not None and shift is not None
        has_valid_shape = x.numel() > 0 and x.shape[-1] == in_features
        if has_valid_shape and words.is_cpu and can_use_cpu_kernel(x):
            output = self._apply_cpu_kernel(x, words, shift, bias)
        else:
            bias = shift[:out_features] if bias is None else shift[:out_features] + bias
            rounded_x = x if self.input_bits is None else self._round_to_int8(x)
            if not (has_valid_shape and words.is_cuda and can_use_cuda_kernel(x) and x.dtype in STORAGE_TYPES):
                return F.linear(rounded_x, self.dequantize_rows(), bias)
            output = compute_cuda_quantized_gemm(rounded_x, words, bias, out_features, self.bits, self.symmetric)

        down, up = self._buffers["down"], self._buffers["up"]
        if up is None or down is None:
            return output
        return output + compute_linear(compute_linear(x, down, None), up, None)

    def _apply_cpu_kernel(self, x: Tensor, words: Tensor, shift: Tensor, bias: Tensor | None) -> Tensor:
        out_features, in_features = self.shape
        output_padding = -out_features % PANEL_SIZE
        input_padding = -in_features % GROUP_SIZE
        if bias is not None:
            shift = shift + (F.pad(bias, (0, output_padding)) if output_padding else bias)
        padded_x = (F.pad(x, (0, input_padding)) if input_padding else x).float().contiguous()
        scheme = QuantizationScheme(self.bits, self.symmetric, 16 if self._buffers["input_bits"] is None else 8)
        output = compute_quantized_gemm(padded_x, words, shift.float(), scheme)
        return (output[..., :out_features] if output_padding else output).to(x.dtype)

    def _look_up_rows(self, indices: Tensor) -> Tensor:
        has_plain_rows = self.up is None and self.words.is_cpu
        if not (has_plain_rows and indices.dtype is torch.int64 and can_use_cpu_kernel(indices)):
            return self.dequantize_rows(indices)
        row_count, width = self.shape
        rows = compute_quantized_embedding(
            indices, self.words, row_count, QuantizationScheme(self.bits, self.symmetric)
        )
        return (rows[..., :width] if width % GROUP_SIZE else rows).to(self.dtype)

    def _round_to_int8(self, x: Tensor) -> Tensor:
        """Return the values that the CPU kernel rounds `x` to. Gradients pass through unchanged."""
        inputs_per_scale = QuantizationScheme(self.bits, self.symmetric).inputs_per_scale
        runs = F.pad(x.detach().float(), (0, -x.shape[-1] % GROUP_SIZE)).unflatten(-1, (-1, inputs_per_scale))
        scales = runs.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        rounded = ((runs * (1 / scales)).round() * scales).flatten(-2)[..., : x.shape[-1]]
        return rounded.to(x.dtype) + (x - x.detach())

    def _split_rows(self) -> list[slice]:
        out_features, in_features = self.shape
        chunk_rows = PANEL_SIZE * max(CHUNK_ELEMENTS // (PANEL_SIZE * in_features), 1)
        return [slice(start, start + chunk_rows) for start in range(0, out_features, chunk_rows)]

    def _write_words(self, codes: Tensor, parameters: Tensor, first_output: int) -> None:
        """`codes` is `[outputs, groups, 64]`, and `parameters` is `[outputs, groups, 2]` in a 16-bit dtype."""
        code_pairs = codes.to(torch.int16).contiguous().view(torch.int32)
        words, *higher_fields = code_pairs.unflatten(-1, (-1, 16 // self.bits)).unbind(-1)
        for field_index, field in enumerate(higher_fields, 1):
            words = words | (field << self.bits * field_index)
        words = torch.cat([words, parameters.contiguous().view(torch.int32)], -1)
        panels = F.pad(words, (0, 0, 0, 0, 0, -len(codes) % PANEL_SIZE)).unflatten(0, (-1, PANEL_SIZE))
        first_panel = first_output // PANEL_SIZE
        self.words[first_panel : first_panel + len(panels)] = panels.permute(0, 2, 3, 1)

    def _read_words(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `_write_words`. Both results are int16."""
        words = self.words[outputs // PANEL_SIZE, :, :, outputs % PANEL_SIZE].contiguous()
        half_words = words[..., None].view(torch.int16)
        fields = [(half_words[..., :-1, :] >> offset) & (2**self.bits - 1) for offset in range(0, 16, self.bits)]
        return torch.stack(fields, -2).flatten(-3), half_words[..., -1, :]

    # The rest lets a part read it as a tensor.

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the dequantized values."""
        return self.shift.dtype

    @property
    def device(self) -> torch.device:
        """The device that holds the codes."""
        return self.words.device

    def numel(self) -> int:
        """Return the number of weights."""
        return self.shape.numel()

    def extra_repr(self) -> str:
        return f"{list(self.shape)}, bits={self.bits}, symmetric={self.symmetric}"

    def __getattr__(self, name: str) -> Any:
        is_read_only_tensor_attribute = hasattr(Tensor, name) and not name.startswith("_") and not name.endswith("_")
        if is_read_only_tensor_attribute:
            return getattr(self.dequantize_rows(), name)
        return super().__getattr__(name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return args[1]._look_up_rows(args[0])
        if func is F.linear and len(args) > 1 and isinstance(args[1], Packed):
            return args[1].apply_linear(args[0], *args[2:], **kwargs)
        args, kwargs = tree_map_only(cls, cls.dequantize_rows, (args, kwargs))
        return func(*args, **kwargs)

    __getitem__ = _apply_to_dequantized(operator.getitem)
    __neg__ = _apply_to_dequantized(operator.neg)
    __pow__ = _apply_to_dequantized(operator.pow)
    __matmul__ = _apply_to_dequantized(operator.matmul)
    __add__ = __radd__ = _apply_to_dequantized(operator.add)
    __mul__ = __rmul__ = _apply_to_dequantized(operator.mul)
    __sub__ = _apply_to_dequantized(operator.sub)
    __rsub__ = _apply_to_dequantized(operator.sub, reflected=True)
    __truediv__ = _apply_to_dequantized(operator.truediv)
    __rtruediv__ = _apply_to_dequantized(operator.truediv, reflected=True)


class _QuantizedLinear(torch.autograd.Function):
    """A linear layer that dequantizes again in the backward pass, instead of keeping a float copy until then."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Packed) -> Tensor:
        return weight.apply_linear(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Packed], output: Tensor) -> None:
        ctx.weight = inputs[1]

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        return output_gradient @ ctx.weight.dequantize_rows().to(output_gradient.dtype), None
