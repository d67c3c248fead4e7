"""Runs the worker, the page and webhooks as one user service."""
