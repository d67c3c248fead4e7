"""The web page: a door to the same services, for people."""
