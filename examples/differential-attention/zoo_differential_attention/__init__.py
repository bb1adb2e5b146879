"""Attention that subtracts one softmax from another."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("attention", "differential", "zoo_differential_attention.part:DifferentialAttention")
