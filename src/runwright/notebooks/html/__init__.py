"""Cells and outputs as safe HTML, for the web page and for an exported file."""
