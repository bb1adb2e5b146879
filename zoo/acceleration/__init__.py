"""Optimizations that are applied to a built model: linear dispatch, draft weights and graph capture."""
