"""Models: the provider, its catalogue, picking, and the ledger that every call goes through."""
