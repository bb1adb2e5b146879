"""A learned, logarithmic bias on attention scores."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("position", "kerple", "zoo_kerple.part:Kerple")
