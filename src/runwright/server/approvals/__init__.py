"""Calls that wait for a person: what the agent is told, and the dialogs of its host."""
