"""The processes of a notebook: its Python kernel, and Node for its other cells."""
