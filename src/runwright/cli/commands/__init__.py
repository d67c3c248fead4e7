"""One module for each command, named after it. Each defines `command`, a `typer.Typer`."""
