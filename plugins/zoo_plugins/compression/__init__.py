"""Quantizers and pruners."""
