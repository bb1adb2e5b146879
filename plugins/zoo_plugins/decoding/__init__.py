"""Samplers, the logits processors that shape their distribution, and drafters."""
