"""Approvals, by which a person decides whether a call is sent."""
