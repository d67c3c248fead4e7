"""Working code, kept as a typed tool that runs with no model: when called, or on a schedule."""
