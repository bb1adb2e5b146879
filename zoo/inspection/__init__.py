"""Inspects a model: its resource estimates, its architecture and its activations."""
