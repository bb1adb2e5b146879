"""Logits processors that force or ban tokens."""
