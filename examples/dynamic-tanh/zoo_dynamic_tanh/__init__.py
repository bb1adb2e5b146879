"""A replacement for normalization that applies a scaled tanh."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("norm", "dynamic_tanh", "zoo_dynamic_tanh.part:DynamicTanh")
