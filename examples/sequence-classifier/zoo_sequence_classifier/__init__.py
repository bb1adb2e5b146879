"""A trainer that fits a classification head on rows of text and label."""

import zoo


@zoo.hookimpl
def zoo_register(registry: zoo.Registry) -> None:
    registry.add("trainer", "classifier", "zoo_sequence_classifier.part:SequenceClassifier")
