"""A model's `transforms`: the record of what was done to its weights. Each is a dict with a `type`."""

import hashlib
from collections.abc import Iterable

from torch import Tensor, nn

from zoo.model.addresses import iterate_addressed_modules
from zoo.model.transformer import Transformer
from zoo.quantization.packed import Packed

TRANSFORM_TYPES = ("quantized", "sparse", "adapter", "lora")
FINGERPRINT_SAMPLE_COUNT = 1009  # A prime, so that the samples of a matrix spread over its columns.


def has_transform(model: Transformer, transform_type: str) -> bool:
    """Return whether `model.transforms` has an entry of this type."""
    return any(transform["type"] == transform_type for transform in model.transforms)


def dequantize_model(model: Transformer) -> None:
    """Replace each `Packed` weight with a float parameter of the values that it was rounded to."""
    for address, module in list(iterate_addressed_modules(model)):
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Packed):
            continue
        if getattr(module, "bias", None) is not None:
            module.get_parameter("bias").data += weight.shift[: weight.shape[0]]
        model.set_weight(f"{address}.weight", nn.Parameter(weight.dequantize_rows().contiguous()))
    model.transforms = [transform for transform in model.transforms if transform["type"] != "quantized"]


def sample_tensor(tensor: Tensor) -> Tensor:
    """Return up to `FINGERPRINT_SAMPLE_COUNT` evenly spaced elements, as float32 on the CPU."""
    elements = tensor.detach().reshape(-1)
    return elements[:: len(elements) // FINGERPRINT_SAMPLE_COUNT + 1].float().cpu()


def fingerprint_tensors(tensors: Iterable[tuple[str, Tensor]]) -> str:
    """Return a digest of a sample of each tensor. The names do not affect it."""
    digest = hashlib.blake2b(digest_size=8)
    for _, tensor in tensors:
        digest.update(sample_tensor(tensor).numpy().tobytes())
    return digest.hexdigest()
