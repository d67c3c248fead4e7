"""Runs: stored work that outlasts its process, with a status, events, artifacts and a cost."""
