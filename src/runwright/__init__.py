"""runwright: the workbench that an AI agent plugs into."""
