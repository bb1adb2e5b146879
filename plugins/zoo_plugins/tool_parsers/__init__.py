"""Tool parsers: the syntaxes in which chat models write tool calls and reasoning."""
