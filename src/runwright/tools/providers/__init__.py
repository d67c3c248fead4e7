"""One file a provider, named as Composio's toolkit is. Each is found by being here."""
