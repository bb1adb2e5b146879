"""A logits processor that truncates by the standard deviation of the logits."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("processor", "top_sigma", "zoo_top_sigma.part:TopSigma")
