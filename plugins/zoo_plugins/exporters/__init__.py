"""The built-in exporters, which write models for other tools."""
