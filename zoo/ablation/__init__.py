"""Trains variants side by side under equal conditions, and tests whether they differ."""
