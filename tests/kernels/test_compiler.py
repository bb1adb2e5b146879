"""Compilation for other CPUs, and the disk cache of machine code."""

from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch

import zoo
from support import assert_close
from zoo.kernels import machine_code, quantized_gemm
from zoo.kernels.attention_operands import AttentionConstants
from zoo.kernels.blocked_gemm import emit_blocked_gemm
from zoo.kernels.builder import I8, I32, I64, Pointer
from zoo.kernels.compiler import compile_kernel, generate_llvm_ir, launch_kernel
from zoo.kernels.decode_attention import emit_decode_attention
from zoo.kernels.gemm import compute_gemm, emit_gemm
from zoo.kernels.integer_dot import DotInstruction
from zoo.kernels.prefill_attention import emit_prefill_attention
from zoo.kernels.quantized_gemm import QuantizationScheme, compute_quantized_gemm, emit_quantized_gemm
from zoo.kernels.target import Target, get_host_target

ARM = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
AVX512 = Target("x86_64-unknown-linux-gnu", "znver4", "+avx2,+avx512bw,+avx512vnni")
ATTENTION = AttentionConstants(
    dtype=torch.float32,
    key_dim=64,
    value_dim=64,
    value_stride=64,
    scale=0.1,
    softcap=None,
    stores_keys=True,
    stores_values=True,
    has_sinks=False,
    has_bias=False,
    causal=True,
)


@pytest.mark.parametrize("features", ["+avx,+avx2,+fma", ""], ids=["avx2", "sse2"])
def test_narrower_x86_vectors_give_the_same_result(features):
    if not get_host_target().has_feature("avx2"):
        pytest.skip("the host is not an x86 CPU with AVX2")
    target = replace(get_host_target(), name="x86-64", features=features)
    x = torch.randn(7, 128)
    weight = torch.randn(64, 128)
    packed = zoo.Packed.nearest(weight, 4)
    assert_close(compute_gemm(x, weight, None, target), x @ weight.T)
    actual = compute_quantized_gemm(x, packed.words, packed.shift, QuantizationScheme(4), target)
    assert_close(actual, x @ packed.dequantize_rows().T, atol=0.01)


@pytest.mark.parametrize(("target", "instruction"), [(ARM, "fmla"), (AVX512, "zmm")], ids=["arm", "avx512"])
@pytest.mark.parametrize(
    ("emit", "argument_count", "constants"),
    [
        (emit_gemm, 7, {"tile_rows": 6, "prefetch_vectors": 4, "reuses_weights": False, "weight_dtype": torch.float16}),
        (emit_quantized_gemm, 7, {"tile_rows": 2, "scheme": QuantizationScheme(4, symmetric=True)}),
        (emit_blocked_gemm, 7, {"weight_dtype": torch.bfloat16}),
        (emit_decode_attention, 27, {"constants": ATTENTION, "prefetch_part_count": 3}),
        (emit_prefill_attention, 27, {"constants": ATTENTION}),
    ],
)
def test_kernel_compiles_to_vector_instructions_of_another_cpu(target, instruction, emit, argument_count, constants):
    assert instruction in compile_to_assembly(emit, argument_count, target, **constants)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target(ARM.triple, "neoverse-n1", "+neon,+dotprod"), "sdot"),
        (Target(AVX512.triple, "znver4", "+avx2,+avx512f,+avx512bw,+avx512vnni"), "vpdpbusd"),
        (Target(AVX512.triple, "alderlake", "+avx2,+avxvnni"), "vpdpbusd"),
        (Target(AVX512.triple, "skylake-avx512", "+avx2,+avx512f,+avx512bw"), "vpmadd"),
    ],
    ids=["arm", "avx512_vnni", "avx_vnni", "avx512"],
)
def test_int8_activations_compile_to_the_dot_product_of_another_cpu(target, instruction, bits):
    scheme = QuantizationScheme(bits, input_bits=8)
    assert instruction in compile_to_assembly(emit_quantized_gemm, 7, target, tile_rows=2, scheme=scheme)


@pytest.mark.parametrize("code_offset", [0, 128], ids=["vnni", "arm"])
@pytest.mark.parametrize("bits", [4, 8])
def test_byte_dot_products_give_the_host_result_when_emulated(bits, code_offset, monkeypatch):
    def add_byte_products(totals, codes, inputs):
        codes = codes.bitcast_to(I8).convert_to(I32)
        products = (codes if code_offset else codes & 255) * inputs.bitcast_to(I8).convert_to(I32)
        return sum((products.shuffle_lanes(range(byte, products.lanes, 4)) for byte in range(4)), totals)

    x = torch.randn(3, 128)
    packed = zoo.Packed.nearest(torch.randn(64, 128), bits)
    operands = x, packed.words, packed.shift, QuantizationScheme(bits, input_bits=8)
    expected = compute_quantized_gemm(*operands)
    instruction = DotInstruction(I8, 8, add_byte_products, code_offset=code_offset)
    monkeypatch.setattr(quantized_gemm, "select_dot_instruction", lambda *_: instruction)
    uncached_target = replace(get_host_target(), features=get_host_target().features + ",+sse2" * (1 + code_offset))
    assert_close(compute_quantized_gemm(*operands, uncached_target), expected, atol=1e-3)


def compile_to_assembly(emit, argument_count, target, **constants):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = machine_code.create_target_machine(target)
    module = machine_code.optimize_module(generate_llvm_ir(emit, argument_count, target, **constants), machine)
    return machine.emit_assembly(module)


def emit_store_seven(builder, address):
    Pointer(address, I64)[0] = builder.create_constant(7)


@pytest.fixture
def count_compilations(monkeypatch, tmp_path):
    """A function that compiles and runs a kernel twice, and returns how often LLVM had to generate code."""
    calls = []
    optimize_module = machine_code.optimize_module
    monkeypatch.setattr(machine_code, "optimize_module", lambda *args: calls.append(args) or optimize_module(*args))
    monkeypatch.setenv("ZOO_CACHE", str(tmp_path))

    def run_twice():
        calls.clear()
        for _ in range(2):
            output = torch.tensor([0])
            launch_kernel(compile_kernel.__wrapped__(emit_store_seven, 1), output)
            assert output.item() == 7
        return len(calls)

    return run_twice


def test_machine_code_is_cached_on_disk(count_compilations):
    assert count_compilations() == 1


def test_corrupt_cache_entry_is_recompiled(count_compilations, tmp_path):
    count_compilations()
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert count_compilations() == 1


def test_unwritable_cache_is_ignored(count_compilations, tmp_path):
    (tmp_path / "kernels").write_text("A file, so that the directory cannot be created.")
    assert count_compilations() == 2
