"""Finds what needs a person, and tells them: incidents, notifications and approval by phone."""
