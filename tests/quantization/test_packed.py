import pytest
import torch
import torch.nn.functional as F

import zoo
from support import assert_close, raises_zoo_error


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_rounding_error_is_within_half_a_step(bits):
    weight = torch.rand(70, 128)
    assert_close(zoo.Packed.nearest(weight, bits).dequantize_rows(), weight, atol=0.51 / (2**bits - 1) + 0.004)


@pytest.mark.parametrize("bits", [0, 3, 16])
def test_unsupported_bit_width_is_rejected(bits):
    with raises_zoo_error(f"got {bits}"):
        zoo.Packed.nearest(torch.randn(4, 4), bits)


@pytest.mark.parametrize("bits", [4, 8])
def test_symmetric_blocks_are_held_exactly(bits):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (37, 96), dtype=torch.int8)
    scales = torch.randn(37, 3).half()
    packed = zoo.Packed.from_blocks(codes, scales, bits)
    assert torch.equal(packed.dequantize_rows(), codes * scales.float().repeat_interleave(32, 1))
    assert_close(packed.to_blocks(), (codes, scales), atol=0)


def test_state_dict_restores_the_scheme_and_the_bit_width():
    affine = zoo.Packed.nearest(torch.randn(5, 70), 2)
    symmetric = zoo.Packed.from_blocks(torch.randint(-8, 8, (5, 64)), torch.randn(5, 2), 4)
    for packed in (affine, symmetric):
        restored = zoo.Packed.from_state_dict(packed.state_dict(), packed.shape)
        assert torch.equal(restored.dequantize_rows(), packed.dequantize_rows())


@pytest.mark.parametrize(
    "read_weight",
    [
        lambda weight, x: x @ weight.T,
        lambda weight, x: weight @ x.t(),
        lambda weight, x: weight.view(2, 3, 64).sum(1),
        lambda weight, x: weight[1:3] * 2 - weight[0],
        lambda weight, x: 1 - 2 * weight / 3 + weight**2,
        lambda weight, x: torch.einsum("oi,bi->bo", weight, x.to(weight.dtype)),
        lambda weight, x: F.normalize(weight, dim=1) * weight.size(1) * weight.ndim,
        lambda weight, x: F.linear(x, weight.float()),
    ],
)
def test_packed_weight_can_be_read_as_a_tensor(read_weight):
    packed = zoo.Packed.nearest(torch.randn(6, 64), 8)
    x = torch.randn(3, 64)
    assert_close(read_weight(packed, x), read_weight(packed.dequantize_rows(), x), atol=2e-3)


def test_backward_pass_saves_no_float_weight_and_matches_torch():
    packed = zoo.Packed.nearest(torch.randn(40, 64), 4)
    x = torch.randn(3, 64, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = packed.apply_linear(x)
    assert saved == []
    expected = torch.autograd.grad(F.linear(x, packed.dequantize_rows()).square().sum(), x)
    assert_close(torch.autograd.grad(output.square().sum(), x), expected, atol=0.02)


def test_adapters_add_up_and_leave_the_base_unchanged():
    base = zoo.Packed.nearest(torch.randn(40, 64), 8)
    base_weight = base.dequantize_rows()
    down, up = torch.randn(2, 64), torch.randn(40, 2)
    adapted = base.attach_adapter(down, up).attach_adapter(down, up)
    restored = zoo.Packed.from_state_dict(adapted.state_dict(), adapted.shape)
    x = torch.randn(3, 64)
    assert_close(restored.dequantize_rows(), base_weight + 2 * up @ down)
    assert_close(restored.apply_linear(x), x @ (base_weight + 2 * up @ down).T, atol=0.01)
    assert torch.equal(base.dequantize_rows(), base_weight)
