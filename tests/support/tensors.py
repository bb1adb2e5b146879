"""Random tensors with unusual memory layouts."""

import torch


def create_strided_tensor(rng, *shape):
    """Return a normal sample that is contiguous, has gaps or is transposed."""
    match rng.choice(["contiguous", "gaps", "transposed"]):
        case "contiguous":
            return torch.randn(shape)
        case "gaps":
            return torch.randn(*shape, 2)[..., 1]
        case "transposed":
            return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
