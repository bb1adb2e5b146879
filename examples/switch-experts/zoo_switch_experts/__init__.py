"""A mixture of experts with a load-balancing loss, a new kind and a variant."""

from pathlib import Path

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add_kind("router", "zoo_switch_experts.part:Router", default="softmax")
    registry.add("router", "softmax", "zoo_switch_experts.part:SoftmaxRouter")
    registry.add("feedforward", "switch", "zoo_switch_experts.part:Switch")
    registry.add_variants(Path(__file__).with_name("registry.toml"))
