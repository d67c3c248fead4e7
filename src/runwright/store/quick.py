"""Stays until its callers have moved to `Database`."""

from runwright.store.database import Database

QuickDatabase = Database
