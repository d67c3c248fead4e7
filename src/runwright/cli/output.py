"""Prints data: as a table for a person, or as JSON for a program."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from runwright.unicode import printable_line

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UNLIMITED_WIDTH = 100_000


def print_json(data: object) -> None:
    """Print JSON data, which may contain pydantic models and dataclasses."""

    def plain(value: object) -> object:
        if isinstance(value, BaseModel):
            return value.model_dump(by_alias=True)
        return to_jsonable_python(value)

    print(json.dumps(data, indent=2, default=plain))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose cells are plain text, never markup. In a pipe, each row is one line."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in columns), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_one_line(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else UNLIMITED_WIDTH)
    with console.capture() as captured:
        console.print(table)
    for line in captured.get().splitlines():
        print(line.rstrip())


def printable(text: str) -> str:
    """Replace control characters with spaces, so that text can't steer the terminal."""
    return "".join(each if each.isprintable() or each in "\n\t" else " " for each in text)


def print_note(*notes: str) -> None:
    """Print each note on stderr, made printable."""
    for note in notes:
        print(printable(note), file=sys.stderr)


def print_answer(text: str) -> None:
    """Print a result: made printable on a terminal, and unchanged in a pipe."""
    print(printable(text) if sys.stdout.isatty() else text, end="" if text.endswith("\n") else "\n")


def _one_line(cell: object) -> str:
    return printable_line("" if cell is None else str(cell))
