"""How the host talks to a guest process."""
