"""Stacks: the order in which a model runs its blocks."""
