"""Wrappers for Composio's toolkits. Each file is named after its toolkit, and is found by that."""
