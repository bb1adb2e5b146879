"""A trainer that also predicts the tokens after the next one."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("trainer", "multi_token", "zoo_multi_token_prediction.part:MultiTokenPrediction")
