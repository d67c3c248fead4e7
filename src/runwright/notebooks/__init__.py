"""Notebooks: their formats, storage, editing and execution."""
