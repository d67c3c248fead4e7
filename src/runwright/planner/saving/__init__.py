"""Turns a finished task into the code of a saved tool."""
