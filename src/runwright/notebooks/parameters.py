"""Sets a notebook's inputs before it runs, as papermill does."""

import json
import keyword
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from runwright.errors import InvalidInput
from runwright.notebooks.filenames import DEPENDENCY_FILES, EXTENSIONS, language_of
from runwright.notebooks.model import SKIP_TAG, Cell, Document, Inputs, Language, NewCell
from runwright.notebooks.parameter_names import check_names, python_names, script_names

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
INJECTED = "injected-parameters"
MARKS = ("parameters", INJECTED)
SCRIPT_PARAMETERS = re.compile(r"parameters\.m?[jt]s")
PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


def parse_parameter(text: str) -> tuple[str, Any]:
    """`NAME=VALUE`. The value is JSON, `True`, `False` or `None`, or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InvalidInput(f"{text[:80]!r} has no value. Write it as NAME=VALUE.")
    try:
        return name.strip(), from_json(value, allow_inf_nan=False)
    except (ValueError, TypeError):
        return name.strip(), PYTHON_CONSTANTS.get(value, value)


def _checked(parameters: Mapping[str, Any]) -> dict[str, Any]:
    for name in parameters:
        if not NAME.fullmatch(name) or keyword.iskeyword(name):
            raise InvalidInput(f"{name[:80]!r} can't name a parameter. Use a variable's name.")
    try:
        return dict(json.loads(json.dumps(dict(parameters), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"A parameter must be JSON data: {error}.") from None


def inputs_by_cell(code: list[Cell], parameters: Mapping[str, Any]) -> dict[str, Inputs]:
    """What each cell needs so that one run has these parameters, while no cell is changed."""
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
    """The document with cells that set these parameters."""
    if not (values := _checked(parameters)):
        return document
    cells = document.cells
    code = [c for c in cells if c.type == "code" and c.filename not in DEPENDENCY_FILES]
    _check_names(values, code, document.language)
    languages = {_language(cell, document.language) for cell in code}
    if languages - {"python"}:
        cells = _for_scripts(cells, values, EXTENSIONS[max(languages - {"python"})])
    if "python" in languages:
        cells = _for_python(cells, values)
    return document.model_copy(update={"cells": cells})


def _check_names(
    given: Collection[str], code: Sequence[Cell | NewCell], language: Language
) -> None:
    """Refuses a parameter that would have no effect. `language` is that of cells with no name."""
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
    """The index after the last cell that sets parameters, or 0 if there is none."""
    places = (at for at, cell in enumerate(cells, 1) for mark in MARKS if is_marked(cell, mark))
    return max(places, default=0)


def _language(cell: Cell | NewCell, default: Language) -> Language:
    return language_of(cell.filename) if cell.filename else default


def _for_python(cells: list[NewCell], values: dict[str, Any]) -> list[NewCell]:
    """A new cell sets the variables, after the cell that has their defaults or else first."""
    injected = NewCell(
        type="code",
        filename=f"{INJECTED}.py",
        content=_assignments(values),
        extras={"metadata": {"tags": [INJECTED]}},
    )
    kept = [cell for cell in cells if not is_marked(cell, INJECTED)]
    place = _after_defaults(kept)
    return [*kept[:place], injected, *kept[place:]]


def _assignments(values: dict[str, Any]) -> str:
    return "\n".join(f"{name} = {value!r}" for name, value in values.items())


def _exports(values: dict[str, Any], defaults: str | None = None) -> str:
    lines = [f"export const {name} = {json.dumps(value)};" for name, value in values.items()]
    return "\n".join([f'export * from "./{defaults}";', *lines] if defaults else lines)


def _is_python(cell: Cell) -> bool:
    return str(cell.filename).endswith(".py")


def is_marked(cell: Cell | NewCell, mark: str) -> bool:
    return cell.filename == f"{mark}.py" or mark in cell.tags


def _for_scripts(cells: list[NewCell], values: dict[str, Any], extension: str) -> list[NewCell]:
    """Scripts share no variables, so the cell that they import their inputs from is replaced."""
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
