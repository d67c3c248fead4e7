"""Runs: everything long has a status, nodes, events, artifacts and a cost."""
