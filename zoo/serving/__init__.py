"""An OpenAI-compatible HTTP server, with a playground."""
