"""Turns code into a version of a saved tool, compares it with the live one, and stores it."""
