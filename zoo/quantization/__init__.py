"""Quantized weights, and how checkpoints store them."""
