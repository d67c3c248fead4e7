"""Learns the shape of each tool's result from real results: field names and types, no values."""
