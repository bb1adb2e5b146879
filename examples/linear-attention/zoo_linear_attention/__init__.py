"""A recurrent mixer with a constant-size decoding state."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("attention", "linear", "zoo_linear_attention.part:LinearAttention")
