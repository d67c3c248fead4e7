"""Jobs as plain files: `export` writes a folder, and `apply` makes the stored jobs match it."""
