"""A trainer for reinforcement learning with group relative policy optimization."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("trainer", "grpo", "zoo_grpo.part:GRPO")
