"""The built-in evaluation tasks."""
