"""Handlers of the protocol's methods, for both legacy and modern clients."""
