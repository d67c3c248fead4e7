"""One module a command, named after it. Each has a `command`, which is a `typer.Typer`."""
