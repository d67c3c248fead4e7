"""Composio as a source of tools. The wrappers themselves are in `tools/providers`."""
