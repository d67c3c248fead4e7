"""Turns what the services give into what the templates show."""
