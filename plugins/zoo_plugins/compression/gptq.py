"""GPTQ (Frantar et al., 2022): each input's rounding error is compensated in the weights that are rounded later."""

import torch
from torch import Tensor

import zoo

BLOCK_SIZE = 64  # Inputs whose errors are applied to the remaining weights in one matrix multiplication.


def quantize_with_gptq(weight: Tensor, input_covariance: Tensor, bits: int) -> zoo.Packed:
    """Return `weight` `[outputs, inputs]` with the codes that approximately minimize the layer's output error."""
    out_features, in_features = weight.shape
    groups = zoo.Packed.split_into_groups(weight)  # [outputs, groups, group_size]
    group_count, group_size = groups.shape[1:]
    scale, minimum = zoo.Packed.compute_quantization_params(groups, bits)
    group_scales = scale[..., 0].T.contiguous()  # [groups, outputs]
    group_minimums = minimum[..., 0].T.contiguous()

    input_order = input_covariance.diagonal().argsort(descending=True)  # The most important inputs come first.
    error_factors = _factorize_inverse(input_covariance[input_order][:, input_order])
    remaining_weights = weight.T[input_order].contiguous()  # [inputs, outputs]
    codes = torch.zeros(group_count * group_size, out_features)

    for start in range(0, in_features, BLOCK_SIZE):
        end = min(start + BLOCK_SIZE, in_features)
        errors = []
        for rank, input_index in enumerate(input_order[start:end].tolist(), start):
            group = input_index // group_size
            offsets = remaining_weights[rank] - group_minimums[group]
            codes[input_index] = (offsets / group_scales[group]).round().clamp(0, 2**bits - 1)
            error = (offsets - group_scales[group] * codes[input_index]) / error_factors[rank, rank]
            remaining_weights[rank + 1 : end].addr_(error_factors[rank, rank + 1 : end], error, alpha=-1)
            errors.append(error)
        remaining_weights[end:].addmm_(error_factors[start:end, end:].T, torch.stack(errors), alpha=-1)

    packed = zoo.Packed(out_features, in_features, bits)
    packed.pack_codes(codes.T.contiguous().view_as(groups), scale, minimum)
    return packed


def _factorize_inverse(covariance: Tensor) -> Tensor:
    """Return the upper Cholesky factor of the inverse. Damping keeps it invertible, and regularizes a small sample."""
    covariance = covariance.double()
    variances = covariance.diagonal()
    variances.add_(0.05 * variances.median() + 1e-3 * variances.mean() + 1e-12)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    return torch.linalg.cholesky(inverse, upper=True).float()
