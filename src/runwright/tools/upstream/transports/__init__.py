"""How messages reach another server."""
