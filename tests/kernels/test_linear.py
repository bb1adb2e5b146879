import random

import pytest
import torch
import torch.nn.functional as F

import zoo
from support import assert_close
from support.tensors import create_strided_tensor
from zoo.kernels import large_linear
from zoo.kernels.blocked_gemm import compute_blocked_gemm, supports_blocked_gemm
from zoo.kernels.linear import compute_linear
from zoo.kernels.transpose import copy_tensor


def draw_operands(seed):
    rng = random.Random(seed)
    row_count = rng.choice([1, 2, 5, 7, 13, 16, 61, 150])
    in_features = rng.choice([16, 48, 100, 192, 4096])
    out_features = rng.choice([1, 4, 7, 33, 130])
    x = create_strided_tensor(rng, 1, row_count, in_features)
    weight = torch.randn(out_features, in_features) / in_features**0.5
    bias = rng.choice([None, create_strided_tensor(rng, out_features)])
    return x, weight, bias


@pytest.mark.parametrize("seed", range(16))
def test_float32_matches_torch(seed):
    operands = draw_operands(seed)
    assert_close(compute_linear(*operands), F.linear(*operands))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(8))
def test_half_precision_matches_torch(seed, dtype):
    operands = [operand if operand is None else operand.to(dtype) for operand in draw_operands(seed)]
    assert_close(compute_linear(*operands), F.linear(*operands), atol=0.04)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(8))
def test_widened_weight_matches_its_float32_copy(seed, dtype):
    x, weight, bias = draw_operands(seed)
    weight = weight.to(dtype)
    assert_close(compute_linear(x, weight, bias, widen=True), F.linear(x, weight.float(), bias))


@pytest.mark.parametrize("seed", range(16))
def test_quantized_weight_matches_its_dequantized_copy(seed):
    x, weight, bias = draw_operands(seed)
    packed = zoo.Packed.nearest(weight, bits=[8, 4, 8, 4, 2, 1][seed % 6])
    assert_close(packed.apply_linear(x, bias), F.linear(x, packed.dequantize_rows(), bias), atol=1e-3)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("row_count", "in_features"), [(1, 96), (3, 32), (70, 128)])
def test_symmetric_weight_matches_its_dequantized_copy(bits, row_count, in_features):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (37, in_features))
    packed = zoo.Packed.from_blocks(codes, (torch.randn(37, in_features // 32) / 2**bits).half(), bits)
    x = torch.randn(row_count, in_features)
    assert_close(packed.apply_linear(x), F.linear(x, packed.dequantize_rows()), atol=2e-3)


@pytest.mark.parametrize("seed", range(12))
def test_int8_activations_match_an_input_that_torch_rounded(seed, monkeypatch):
    x, weight, bias = draw_operands(seed)
    packed = zoo.Packed.nearest(weight, bits=[8, 4, 4, 2, 8, 1][seed % 6])
    packed.enable_int8_activations()
    groups = zoo.Packed.split_into_groups(x[0])
    scales = groups.abs().amax(-1, keepdim=True) / 127
    rounded_x = ((groups * (1 / scales)).round() * scales).flatten(1)[None, :, : x.shape[-1]]
    assert_close(packed.apply_linear(x, bias), F.linear(rounded_x, packed.dequantize_rows(), bias), atol=1e-3)
    kernel_output = packed.apply_linear(x, bias)
    monkeypatch.setattr("zoo.quantization.packed.can_use_cpu_kernel", lambda _: False)
    assert_close(packed.apply_linear(x, bias), kernel_output, atol=1e-3)


def test_int8_activations_do_not_saturate_at_the_largest_codes():
    packed = zoo.Packed.from_blocks(torch.full((32, 64), 7), torch.ones(32, 2), 4)
    packed.enable_int8_activations()
    assert_close(packed.apply_linear(torch.ones(1, 64)), torch.full((1, 32), 7.0 * 64))


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_row_result_does_not_depend_on_the_row_count(bits):
    x = torch.randn(70, 192)
    packed = zoo.Packed.nearest(torch.randn(33, 192), bits)
    for row_count in (1, 2, 3, 7):
        assert torch.equal(packed.apply_linear(x[:row_count]), packed.apply_linear(x)[:row_count])


def test_row_result_does_not_depend_on_the_row_count():
    x = torch.randn(16, 192)
    weight = torch.randn(33, 192)
    for row_count in (1, 2, 7):
        assert torch.equal(compute_linear(x[:row_count], weight, None), compute_linear(x, weight, None)[:row_count])


def test_quantized_kernel_handles_outliers_and_zero_rows():
    packed = zoo.Packed.nearest(torch.randn(32, 64), 8)
    x = torch.randn(2, 64)
    x[0, 0] = 500
    x[1] = 0
    assert_close(packed.apply_linear(x), x @ packed.dequantize_rows().T, atol=0.2)


def test_quantized_kernel_propagates_nan():
    x = torch.randn(1, 64)
    x[0, 5] = torch.nan
    assert zoo.Packed.nearest(torch.randn(32, 64), 8).apply_linear(x).isnan().all()


@pytest.mark.parametrize("max_transposed_outputs", [16, 1000])
@pytest.mark.parametrize("shapes", [((2, 70, 130), (90, 130), (90,)), ((2, 40, 144), (80, 144), (80,))])
def test_large_linear_output_and_gradients_match_torch(shapes, max_transposed_outputs, monkeypatch):
    monkeypatch.setattr(large_linear, "MAX_TRANSPOSED_OUTPUTS", max_transposed_outputs)
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with torch.enable_grad():
        actual = large_linear.LargeLinear.apply(*operands)
        expected = F.linear(*operands)
        actual_gradients = torch.autograd.grad(actual.sin().sum(), operands)
        expected_gradients = torch.autograd.grad(expected.sin().sum(), operands)
    assert_close(actual, expected)
    assert_close(actual_gradients, expected_gradients, atol=2e-3)


@pytest.mark.parametrize("seed", range(12))
def test_blocked_gemm_matches_torch(seed):
    rng = random.Random(seed)
    row_count = rng.choice([12, 13, 67, 131])
    in_features = rng.choice([16, 48, 208, 16384])
    out_features = rng.choice([32, 33, 47, 130])
    x = torch.randn(row_count, in_features)
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    weight = (torch.randn(out_features, in_features) / in_features**0.5).to(dtype)
    bias = rng.choice([None, torch.randn(out_features)])
    assert supports_blocked_gemm(row_count, out_features, in_features)
    assert_close(compute_blocked_gemm(x, weight, bias), F.linear(x, weight.float(), bias))


@pytest.mark.parametrize("seed", range(12))
def test_transposing_copy_matches_torch(seed):
    rng = random.Random(seed)
    row_count, column_count = rng.choices([3, 16, 17, 65, 70, 131], k=2)
    source = torch.randn(row_count, column_count + 5)[:, 2 : 2 + column_count].t()
    assert torch.equal(copy_tensor(torch.empty(source.shape), source), source)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True], ids=["affine", "symmetric"])
def test_quantized_embedding_gives_the_dequantized_rows(bits, symmetric):
    packed = zoo.Packed.nearest(torch.randn(70, 160), bits)
    if symmetric:
        codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (70, 160))
        packed = zoo.Packed.from_blocks(codes, torch.randn(70, 5), bits)
    token_ids = torch.randperm(70).view(7, 10).t()
    assert torch.equal(F.embedding(token_ids, packed), packed.dequantize_rows()[token_ids])


@pytest.mark.parametrize("token_id", [-1, 70])
def test_quantized_embedding_rejects_an_index_out_of_range(token_id):
    with pytest.raises(IndexError, match="size of 70"):
        F.embedding(torch.tensor([0, token_id]), zoo.Packed.nearest(torch.randn(70, 64), 4))
