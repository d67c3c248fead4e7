"""Tries a saved tool with no write: dry runs, tests against its past runs, and a type check."""
