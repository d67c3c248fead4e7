"""Reads and writes Jupyter's `.ipynb`. Our own fields go under the metadata key `runwright`."""

# nbformat has no type annotations.
# mypy: allow-untyped-calls

import json
import re
import secrets
from collections.abc import Iterator
from functools import partial
from typing import get_args

import nbformat
from nbformat.validator import iter_validate
from pydantic import ValidationError
from pydantic_core import from_json

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.notebooks.checks import ID, MAX_TITLE_LENGTH, check_cell_count
from runwright.notebooks.formats.jupyter_outputs import from_jupyter, to_jupyter
from runwright.notebooks.model import (
    DEPENDENCY_FILES,
    LANGUAGES,
    CellType,
    Document,
    Language,
    NewCell,
    Record,
    language_of,
    numbered_filename,
)
from runwright.settings.notebooks import DocumentSettings

FIRST_MINOR_WITH_IDS = 5
LATEST_KNOWN_MINOR = 5
# Fenced code and comments are matched only to get past them.
HEADING = re.compile(
    r"^ {0,3}(```|~~~).*?(?:^ {0,3}\1|\Z)|<!--.*?(?:-->|\Z)|^# +(?P<title>\S[^\n]*)",
    re.MULTILINE | re.DOTALL,
)
PYTHON_KERNEL = {"display_name": "Python 3", "language": "python", "name": "python3"}
WIDGET_STATE = "application/vnd.jupyter.widget-state+json"
RESULT_KEYS = ("outputs", "execution_count")
MODELLED_KEYS = ("cell_type", "source", "id", *RESULT_KEYS)


class RunwrightMetadata(Record):
    """The value of the metadata key `runwright`, on a notebook or a cell."""

    filename: str | None = None
    srcbook: JsonObject | None = None


def read(settings: DocumentSettings, text: str, default_title: str) -> Document:
    notebook = _parse(settings, text)
    metadata = notebook["metadata"]
    cells = [_read_cell(cell) for cell in notebook["cells"]]
    extras = {
        "srcbook": _pop_own_metadata(metadata).srcbook or {},
        "jupyter": {"metadata": metadata, "nbformat_minor": notebook["nbformat_minor"]},
    }
    texts = (cell.content for cell in cells if cell.type == "markdown")
    headings = (found["title"] for text in texts for found in HEADING.finditer(text))
    heading = next(filter(None, headings), "")
    title = metadata.get("title", "").strip() or heading or default_title
    return Document(
        title=title[:MAX_TITLE_LENGTH], language=_language(metadata), cells=cells, extras=extras
    )


def write(document: Document) -> Iterator[str]:
    """Yield the file in pieces, laid out as Jupyter does. One cell at a time is held as JSON."""
    notebook = document.extras.get("jupyter") or _new_notebook(document)
    metadata = dict(notebook["metadata"])
    if srcbook := document.extras.get("srcbook"):
        metadata["runwright"] = {"srcbook": srcbook}
    if widgets := _widgets(document, metadata.get("widgets")):
        metadata["widgets"] = widgets
    cells, unnamed = [], 0
    for cell in document.cells:
        # Leave out a filename that the cell would get anyway when the file is opened.
        is_implied = cell.filename == numbered_filename(document.language, unnamed + 1)
        unnamed += is_implied
        has_id = notebook["nbformat_minor"] >= FIRST_MINOR_WITH_IDS
        filename = None if is_implied else cell.filename
        cells.append(partial(_saved_cell, cell, filename, document.language, has_id))
    whole = _as_saved(notebook | {"nbformat": 4, "metadata": metadata, "cells": []})
    encoder = json.JSONEncoder(
        indent=1, sort_keys=True, ensure_ascii=False, default=lambda cell: cell()
    )
    yield from encoder.iterencode(whole | {"cells": cells})
    yield "\n"


def _saved_cell(
    cell: NewCell, filename: str | None, language: Language, has_id: bool
) -> JsonObject:
    written = _write_cell(cell, filename)
    is_foreign = filename and (language_of(filename) == "python") != (language == "python")
    if is_foreign and written["cell_type"] == "code":
        # Jupyter would run it in the notebook's language. A raw cell has no place for outputs.
        ran = {key: written.pop(key) for key in RESULT_KEYS}
        written["metadata"]["runwright"] |= ran if cell.output else {}
        written["cell_type"] = "raw"
    if has_id:
        written["id"] = cell.id or secrets.token_hex(6)
    return dict(_as_saved({"metadata": {}, "cells": [written]})["cells"][0])


def _as_saved(notebook: JsonObject) -> JsonObject:
    """Split texts into lines, and drop the keys that Jupyter doesn't save."""
    return dict(json.loads(nbformat.v4.writes(nbformat.from_dict(notebook))))


def _parse(settings: DocumentSettings, text: str) -> JsonObject:
    """Parse and validate a notebook. Gives format 4, with joined texts and an id for each cell."""
    try:
        raw = from_json(text)
    except ValueError as error:
        raise _invalid(f"it is not valid JSON ({error})") from None
    major = raw.get("nbformat") if isinstance(raw, dict) else None
    if major not in (3, 4) or {type(major), type(raw.get("nbformat_minor"))} != {int}:
        raise _invalid('it needs an "nbformat" of 3 or 4, and an "nbformat_minor"')
    if isinstance(raw.get("cells"), list):
        check_cell_count(settings, len(raw["cells"]))
    try:
        if major == 4:
            _fill_in_defaults(raw)
        notebook = nbformat.versions[major].to_notebook_json(raw)
        notebook = nbformat.convert(notebook, 4)
        _assign_ids(notebook["cells"])
        minor = max(notebook["nbformat_minor"], FIRST_MINOR_WITH_IDS)
        # Editors add keys of their own, and Jupyter accepts those too.
        checked = notebook | {"nbformat_minor": minor}
        problem = next(iter_validate(checked, relax_add_props=True), None)
    except InvalidInput:  # It is a ValueError too, and already names the cause.
        raise
    except (AttributeError, LookupError, TypeError, ValueError, nbformat.ValidationError) as error:
        raise _invalid(f"a part is missing or of the wrong type ({str(error)[:100]})") from None
    if problem:
        place = "/".join(map(str, problem.absolute_path))
        raise _invalid(f"at /{place}, {problem.message[:200]}")
    return dict(notebook)


def _fill_in_defaults(notebook: JsonObject) -> None:
    """Add the fields that people and programs leave out when they write a notebook themselves."""
    if kernel := notebook.setdefault("metadata", {}).get("kernelspec"):
        kernel.setdefault("name", "python3")
        kernel.setdefault("display_name", kernel["name"])
    for number, cell in enumerate(notebook["cells"], 1):
        kind = cell["cell_type"]
        if kind not in get_args(CellType) and notebook["nbformat_minor"] <= LATEST_KNOWN_MINOR:
            raise _invalid(f"cell {number} has the unknown type {str(kind)[:40]!r}")
        own = cell.setdefault("metadata", {}).get("runwright")
        if kind == "raw" and isinstance(own, dict) and "outputs" in own:
            cell |= {"cell_type": "code"} | {key: own.pop(key, None) for key in RESULT_KEYS}
        if kind == "code":
            cell.setdefault("outputs", [])
            cell.setdefault("execution_count", None)


def _assign_ids(cells: list[JsonObject]) -> None:
    seen = set()
    for cell in cells:
        given = cell.get("id")
        if not isinstance(given, str) or not ID.fullmatch(given) or given in seen:
            cell["id"] = secrets.token_hex(6)
        seen.add(cell["id"])


def _invalid(cause: str) -> InvalidInput:
    return InvalidInput(f"The .ipynb is invalid: {cause}. Correct it, or save it again in Jupyter.")


def _pop_own_metadata(metadata: JsonObject) -> RunwrightMetadata:
    try:
        return RunwrightMetadata.model_validate(metadata.pop("runwright", {}))
    except ValidationError:
        raise _invalid('the metadata under "runwright" is not as it was exported') from None


def _language(metadata: JsonObject) -> Language:
    kernel, info = metadata.get("kernelspec", {}), metadata.get("language_info", {})
    named = str(kernel.get("language") or info.get("name") or "python").lower()
    for language in LANGUAGES.values():
        if language in named:
            return language
    raise InvalidInput(
        f"This notebook is in {named[:40]!r}. runwright runs Python, TypeScript and JavaScript."
    )


def _read_cell(cell: JsonObject) -> NewCell:
    kind = cell["cell_type"]
    if kind not in get_args(CellType):
        # This type is from a later Jupyter. It is shown as a raw cell, and saved unchanged.
        extras = {key: value for key, value in cell.items() if key != "id"}
        text = extras.get("source")
        if isinstance(text, str):
            extras["source"] = ""
        content = text if isinstance(text, str) else ""
        return NewCell(id=cell["id"], type="raw", content=content, extras=extras)
    filename = _pop_own_metadata(cell["metadata"]).filename
    return NewCell(
        id=cell["id"],
        type="code" if filename else kind,
        content=cell["source"],
        filename=filename,
        output=from_jupyter(cell["outputs"], cell["execution_count"]) if kind == "code" else None,
        extras={key: value for key, value in cell.items() if key not in MODELLED_KEYS},
    )


def _write_cell(cell: NewCell, filename: str | None) -> JsonObject:
    if "cell_type" in cell.extras:
        return cell.extras | ({"source": cell.content} if cell.content else {})
    # Jupyter would run a list of dependencies as code.
    kind = "raw" if cell.filename in DEPENDENCY_FILES else cell.type
    metadata = cell.extras.get("metadata", {})
    if filename:
        metadata = metadata | {"runwright": {"filename": filename}}
    written = cell.extras | {"cell_type": kind, "source": cell.content, "metadata": metadata}
    if kind == "code":
        written["outputs"] = to_jupyter(cell.output) if cell.output else []
        written["execution_count"] = cell.output and cell.output.execution_count
    return written


def _widgets(document: Document, opened_with: object) -> JsonObject | None:
    """Merge the widget state of the runs. The file's state is kept while any of its outputs is."""
    outputs = [cell.output for cell in document.cells if cell.output]
    state: JsonObject = {}
    for output in sorted(outputs, key=lambda output: output.execution_count or 0):
        state |= output.widgets
    if not state:
        return None
    match opened_with.get(WIDGET_STATE) if isinstance(opened_with, dict) else None:
        case {"state": dict(earlier)} if any(output.jupyter for output in outputs):
            state = earlier | state
    return {WIDGET_STATE: {"state": state, "version_major": 2, "version_minor": 0}}


def _new_notebook(document: Document) -> JsonObject:
    metadata = {"title": document.title, "language_info": {"name": document.language}}
    if document.language == "python":
        metadata["kernelspec"] = PYTHON_KERNEL
    return {"metadata": metadata, "nbformat_minor": FIRST_MINOR_WITH_IDS}
