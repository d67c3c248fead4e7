"""Runs cells and installs, in whichever process holds the notebook."""
