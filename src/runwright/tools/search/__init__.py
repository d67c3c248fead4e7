"""Finds tools: by keyword, and by meaning if the extra `semantic` is installed."""
