"""Reads and writes checkpoints, in a directory or on the hub."""
