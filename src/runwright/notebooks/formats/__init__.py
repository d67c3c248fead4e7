"""Notebook files: `.src.md` and `.ipynb`."""
