"""Reads what people and agents want to know about a job. Nothing here changes anything."""
