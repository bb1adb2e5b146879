"""A stack with several residual streams and learned connections between them."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("stack", "hyper_connections", "zoo_hyper_connections.part:HyperConnections")
