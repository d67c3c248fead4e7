"""Sets a notebook's inputs before it runs, as papermill does."""

import json
import keyword
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.notebooks.model import (
    DEPENDENCY_FILES,
    EXTENSIONS,
    SKIP_TAG,
    Cell,
    Document,
    Inputs,
    Language,
    NewCell,
    language_of,
)
from runwright.notebooks.parameter_names import WORD, check_names, python_names, script_names

INJECTED = "injected-parameters"
MARKS = ("parameters", INJECTED)
SCRIPT_PARAMETERS = re.compile(r"parameters\.m?[jt]s")
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def parse_parameter(text: str) -> tuple[str, Any]:
    """Parse `NAME=VALUE`. The value is JSON, `True`, `False` or `None`, or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidInput(f"{text[:80]!r} has no value. Write it as NAME=VALUE.")
    try:
        return name.strip(), from_json(value, allow_inf_nan=False)
    except (ValueError, TypeError):
        return name.strip(), PYTHON_CONSTANTS.get(value, value)


def _checked(parameters: Mapping[str, Any]) -> JsonObject:
    for name in parameters:
        if not WORD.fullmatch(name) or keyword.iskeyword(name):
            raise InvalidInput(f"{name[:80]!r} can't name a parameter. Use a variable's name.")
    try:
        return dict(json.loads(json.dumps(dict(parameters), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"A parameter must be JSON data: {error}.") from None


def inputs_by_cell(code: list[Cell], parameters: Mapping[str, Any]) -> dict[str, Inputs]:
    """Give the code that sets the parameters for one run, by cell id. No cell is changed."""
    if not (values := _checked(parameters)):
        return {}
    _check_names(values, code, "python")
    defaults = next(
        (cell for cell in code if SCRIPT_PARAMETERS.fullmatch(cell.filename or "")), None
    )
    modules = {"parameters.ts": _exports(values)}
    if defaults:
        stored = f"stored-{defaults.filename}"
        modules = {str(defaults.filename): _exports(values, stored), stored: defaults.content}
    inputs = {cell.id: Inputs(modules=modules) for cell in code if not _is_python(cell)}
    if first := next(filter(_is_python, code[_after_defaults(code) :]), None):
        inputs[first.id] = Inputs(assignments=_assignments(values))
    return inputs


def with_parameters(document: Document, parameters: Mapping[str, Any]) -> Document:
    """Give the document with added cells that set these parameters."""
    if not (values := _checked(parameters)):
        return document
    cells = document.cells
    code = [c for c in cells if c.type == "code" and c.filename not in DEPENDENCY_FILES]
    _check_names(values, code, document.language)
    languages = {_language(cell, document.language) for cell in code}
    if languages - {"python"}:
        cells = _inject_script(cells, values, EXTENSIONS[max(languages - {"python"})])
    if "python" in languages:
        cells = _inject_python(cells, values)
    return document.model_copy(update={"cells": cells})


def _check_names(
    given: Collection[str], code: Sequence[Cell | NewCell], language: Language
) -> None:
    """Refuse a parameter that would have no effect. Cells with no filename are in `language`."""
    python = [cell for cell in code if _language(cell, language) == "python"]
    place = _after_defaults(python)
    defaults = [cell.content for cell in python if _after_defaults([cell])]
    before = [cell.content for cell in python[:place]]
    after = [cell.content for cell in python[place:] if SKIP_TAG not in cell.tags]
    exporting: list[str] = []
    importing: list[str] = []
    for cell in (cell for cell in code if _language(cell, language) != "python"):
        has_defaults = SCRIPT_PARAMETERS.fullmatch(str(cell.filename).removeprefix("default-"))
        (exporting if has_defaults else importing).append(cell.content)
    check_names(given, python_names(defaults, before, after), script_names(exporting, importing))


def _after_defaults(cells: Sequence[Cell | NewCell]) -> int:
    """Give the index after the last cell that sets parameters, or 0 if there is none."""
    places = (at for at, cell in enumerate(cells, 1) for mark in MARKS if is_marked(cell, mark))
    return max(places, default=0)


def _language(cell: Cell | NewCell, default: Language) -> Language:
    return language_of(cell.filename) if cell.filename else default


def _inject_python(cells: list[NewCell], values: JsonObject) -> list[NewCell]:
    """Insert a cell that sets the variables, after the cell with their defaults or else first."""
    injected = NewCell(
        type="code",
        filename=f"{INJECTED}.py",
        content=_assignments(values),
        extras={"metadata": {"tags": [INJECTED]}},
    )
    kept = [cell for cell in cells if not is_marked(cell, INJECTED)]
    place = _after_defaults(kept)
    return [*kept[:place], injected, *kept[place:]]


def _assignments(values: JsonObject) -> str:
    return "\n".join(f"{name} = {value!r}" for name, value in values.items())


def _exports(values: JsonObject, defaults: str | None = None) -> str:
    lines = [f"export const {name} = {json.dumps(value)};" for name, value in values.items()]
    return "\n".join([f'export * from "./{defaults}";', *lines] if defaults else lines)


def _is_python(cell: Cell) -> bool:
    return str(cell.filename).endswith(".py")


def is_marked(cell: Cell | NewCell, mark: str) -> bool:
    return cell.filename == f"{mark}.py" or mark in cell.tags


def _inject_script(cells: list[NewCell], values: JsonObject, extension: str) -> list[NewCell]:
    """Replace the cell that scripts import their parameters from, and keep its defaults."""
    cells = list(cells)
    for place, cell in enumerate(cells):
        if SCRIPT_PARAMETERS.fullmatch(cell.filename or ""):
            defaults = f"default-{cell.filename}"
            content = _exports(values, defaults)
            cells[place] = NewCell(type="code", filename=cell.filename, content=content)
            if all(other.filename != defaults for other in cells):
                cells.insert(place, cell.model_copy(update={"filename": defaults}))
            return cells
    module = NewCell(type="code", filename=f"parameters.{extension}", content=_exports(values))
    return [module, *cells]
