"""Discovers plugins and holds the parts, kinds and variants that they register. Nothing here imports torch."""
