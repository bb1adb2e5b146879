"""Quantization, pruning and distillation, and the measurement of what they cost in quality."""
