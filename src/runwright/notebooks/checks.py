"""Checks what users put in a notebook: its title, its cells, and the JSON that they type."""

import json
import re
from collections import Counter
from collections.abc import Collection

from pydantic_core import from_json

from runwright.errors import InvalidInput, LimitExceeded
from runwright.json_values import JsonObject
from runwright.notebooks.model import Cell, Document, NewCell, check_filename, free_filename
from runwright.settings.notebooks import DocumentSettings
from runwright.unicode import without_surrogates

MAX_TITLE_LENGTH = 500
ID = re.compile(r"[A-Za-z0-9_-]{1,64}")

# The parser that takes comments and trailing commas is slow.
MAX_JSON_CHARACTERS = 32_000


def checked_document(settings: DocumentSettings, document: Document) -> Document:
    """Check a document. Gives it with a one-line title, and a filename for each code cell."""
    title = checked_title(document.title)
    check_cell_count(settings, len(document.cells))
    for cell in document.cells:
        check_cell(settings, cell)
    filenames = Counter(cell.filename for cell in document.cells if cell.filename)
    ids = Counter(cell.id for cell in document.cells if cell.id)
    for name, count in [*filenames.most_common(1), *ids.most_common(1)]:
        if count > 1:
            raise InvalidInput(f"{count} cells are named {name}. Give each a name of its own.")
    named, number = [], 0
    for cell in document.cells:
        if cell.type == "code" and not cell.filename:
            filename, number = free_filename(document.language, number, filenames.__contains__)
            cell = cell.model_copy(update={"filename": filename})
        named.append(cell)
    return document.model_copy(update={"title": title, "cells": named})


def checked_title(title: str) -> str:
    title = without_surrogates(" ".join(title.split()))
    if not 0 < len(title) <= MAX_TITLE_LENGTH:
        raise InvalidInput(f"Give the notebook a title of 1 to {MAX_TITLE_LENGTH} characters.")
    return title


def check_cell_count(settings: DocumentSettings, count: int) -> None:
    if count > settings.max_cells:
        raise LimitExceeded(
            f"A notebook holds at most {settings.max_cells:,} cells. Split it in two, "
            "or raise RUNWRIGHT_MAX_CELLS."
        )


def check_cell(settings: DocumentSettings, cell: NewCell) -> None:
    check_content(settings, cell.content)
    if cell.id is not None:
        check_id(cell.id)
    if cell.filename:
        if cell.type != "code":
            raise InvalidInput("Only a code cell has a filename. Leave it out, or make this code.")
        check_filename(cell.filename)


def check_content(settings: DocumentSettings, content: str) -> None:
    try:
        size = len(content.encode())
    except UnicodeEncodeError as error:
        raise InvalidInput(
            f"Character {error.start} of the cell is half of a surrogate pair. Remove it."
        ) from None
    if size > settings.source_limit:
        raise LimitExceeded(
            f"A cell holds at most {settings.source_limit:,} bytes, and this one has {size:,}. "
            "Split it, or raise RUNWRIGHT_SOURCE_LIMIT."
        )


def check_background(filenames: Collection[str], code: list[Cell]) -> None:
    """Refuse background cells that aren't scripts. A Python cell would block those after it."""
    able = [cell.filename for cell in code if cell.filename and not cell.filename.endswith(".py")]
    for filename in filenames:
        if filename not in able:
            raise InvalidInput(
                f"{filename[:80]!r} can't run in the background. Name one of the notebook's "
                f"TypeScript and JavaScript cells: {', '.join(able[:20]) or 'it has none'}."
            )


def check_id(text: str) -> None:
    if not ID.fullmatch(text):
        raise InvalidInput(
            f"{text[:80]!r} is not a valid id. Use 1 to 64 letters, digits, _ and -."
        )


def read_object(text: str, what: str) -> JsonObject:
    """Parse a JSON object that may have comments and trailing commas. `what` names it in errors."""
    import json5

    if len(text) > MAX_JSON_CHARACTERS:
        raise LimitExceeded(
            f"{what} is longer than {MAX_JSON_CHARACTERS:,} characters. Shorten it."
        )
    try:
        # Once more as plain JSON, which joins surrogate pairs and refuses lone ones.
        value = from_json(json.dumps(json5.loads(text)))
    except RecursionError:
        raise LimitExceeded(f"{what} is nested too deeply. Flatten it.") from None
    except (ValueError, OverflowError) as error:
        cause = str(error).replace("<string>:", "line ")
        raise InvalidInput(f"{what} is not valid JSON ({cause}). Correct it.") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be a JSON object, in braces.")
    return value
