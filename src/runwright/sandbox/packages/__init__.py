"""Installs from PyPI and npm, done on the host for guests to read."""
