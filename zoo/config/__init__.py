"""Validates variants and the options for generation and training."""
