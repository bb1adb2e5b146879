"""Assembles a variant's parts into a model, and runs it."""
