"""A notebook as a tool: its parameters cell gives the schema, and its last value is the result.

Its file is a `.src.md` whose last line is a comment with the tool's settings.
"""

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import json5

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.notebooks import dependencies
from runwright.notebooks.checks import read_object
from runwright.notebooks.execution.session import Code, NotebookSession
from runwright.notebooks.formats import srcmd
from runwright.notebooks.model import (
    DEPENDENCY_FILES,
    EXTENSIONS,
    PACKAGE_JSON,
    RAISES_TAG,
    REQUIREMENTS,
    SKIP_TAG,
    Cell,
    Document,
    Inputs,
    NewCell,
)
from runwright.notebooks.parameters import INJECTED, SCRIPT_PARAMETERS, inputs_by_cell, is_marked
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import Output
from runwright.sandbox.packages.install import install_python
from runwright.sandbox.packages.locks import install_node_lock
from runwright.sandbox.repeatable import random_seed
from runwright.sandbox.results import CellOutput, PlanResult
from runwright.sandbox.service import Sandbox
from runwright.saved import code, uses
from runwright.saved.records import Definition, FileSettings, Installer, PackageLock
from runwright.settings.notebooks import DocumentSettings
from runwright.work import WorkContext

MARK = "<!-- runwright:tool "
OPENING = re.compile(r"\s*(#[^\n]*\n\s*)?<!--\s*srcbook:", re.IGNORECASE)
"""A notebook's metadata comment, before or after its title. No Python module begins like this."""
PARAMETERS = "parameters.py"
JSON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
    "string": "string",
    "number": "number",
    "boolean": "boolean",
}
TEXT_FORMATS = {"date": "date", "time": "time", "datetime": "date-time", "UUID": "uuid"}
EXPORT = re.compile(r"^export +(?:const|let|var) +(\w+) *(?::([^=\n]{1,200}))?=(.*)$", re.MULTILINE)
MAGIC = re.compile(r"^[ \t]*[%!].*$", re.MULTILINE)
SCRIPT_APPENDS = re.compile(r"""appendFile|sqlite|(flags?:|open\w*\(.*,) *["'](a|r\+)""")
LONGEST_LITERAL = 10_000
_GUEST = "__import__('runwright_guest.tool').tool"
_FAILURES = "__import__('runwright_guest.failures').failures"
_ARGUMENTS = "__import__('runwright_guest.notebook_arguments').notebook_arguments"
_LAST_VALUE = "get_ipython().last_execution_result.result"

LockOf = Callable[[Installer, list[str]], Awaitable[PackageLock]]


def is_notebook(text: str) -> bool:
    return OPENING.match(text) is not None


def as_file(document: Document) -> str:
    """Write a notebook as a tool's `.src.md`, turning its tags into file names and settings."""
    cells = [cell for cell in document.cells if cell.type != "raw" and SKIP_TAG not in cell.tags]
    defaults = next((cell for cell in cells if is_marked(cell, "parameters")), None)
    if defaults:  # The values of an earlier run would override the tool's arguments.
        cells = [cell for cell in cells if not is_marked(cell, INJECTED)]
    defaults = defaults or next((cell for cell in cells if is_marked(cell, INJECTED)), None)
    named, may_fail = [], []
    for number, cell in enumerate(cells, 1):
        filename = cell.filename
        if cell.type == "code" and not filename:
            filename = f"step{number}.{EXTENSIONS[document.language]}"
        if cell is defaults and str(filename).endswith(".py"):
            filename = PARAMETERS
        elif filename == PARAMETERS:
            filename = f"parameters{number}.py"
        named.append(NewCell(type=cell.type, content=cell.content, filename=filename))
        may_fail += [filename] if filename and RAISES_TAG in cell.tags else []
    text = srcmd.write(document.model_copy(update={"cells": named}))
    return with_settings(text, FileSettings(may_fail=may_fail)) if may_fail else text


def with_settings(text: str, settings: FileSettings) -> str:
    written = json.dumps(settings.model_dump(exclude_defaults=True)).replace("-->", "--\\u003e")
    return f"{_split(text)[0]}\n\n{MARK}{written} -->\n"


def read_notebook(
    settings: DocumentSettings, text: str
) -> tuple[Definition, FileSettings, list[str]]:
    """Return a notebook's definition, its settings, and the tools and hosts that it mentions."""
    body, file_settings = _split(text)
    document = srcmd.read(settings, body)
    cells = _code_cells(document)
    if not [cell for cell in cells if not _has_parameters(cell)]:
        raise InvalidInput("The notebook has no code to run. Add a cell.")
    dependencies.listed(PACKAGE_JSON, _content(document, PACKAGE_JSON))
    packages = dependencies.listed(REQUIREMENTS, _content(document, REQUIREMENTS))
    for cell in filter(_is_python, cells):
        code.check_no_block(str(cell.filename), cell.content)
    properties: JsonObject = {}
    for cell in filter(_has_parameters, cells):
        is_python = cell.filename == PARAMETERS
        properties |= _python_parameters(cell.content) if is_python else _exports(cell.content)
    prose = next((cell.content for cell in document.cells if cell.type == "markdown"), "")
    definition = Definition(
        code=text,
        is_notebook=True,
        description="\n\n".join(filter(None, [document.title, prose.strip().split("\n\n")[0]])),
        input_schema={"type": "object", "properties": properties, "additionalProperties": False},
        packages=sorted(packages),
    )
    tree = ast.Module([], [])
    for cell in cells:
        with contextlib.suppress(InvalidInput):  # A script, or a cell in IPython's own syntax.
            tree.body += code.parse(MAGIC.sub("", cell.content)).body
    return definition, file_settings, uses.named_in("\n".join(c.content for c in cells), tree)


def npm_packages(settings: DocumentSettings, definition: Definition) -> list[str]:
    """What a tool's `package.json` lists. A module has none."""
    if not definition.is_notebook:
        return []
    return _npm_packages(srcmd.read(settings, _split(definition.code)[0]))


def python_cells(settings: DocumentSettings, definition: Definition) -> list[tuple[str, str]]:
    """Returns the file name and text of a notebook's cells, up to one that isn't plain Python."""
    cells = []
    for cell in filter(_is_python, _code_cells(srcmd.read(settings, _split(definition.code)[0]))):
        text = re.sub(r"^[%!]pip .*$", "", cell.content, flags=re.MULTILINE)
        try:
            code.parse(text)
        except InvalidInput:  # A magic can define or change any name.
            break
        cells.append((str(cell.filename), text))
    return cells


class NotebookRun:
    """One run of a saved notebook, in the fresh kernel and empty folder of `session`."""

    def __init__(
        self,
        settings: DocumentSettings,
        sandbox: Sandbox,
        session: NotebookSession,
        text: str,
        lock_of: LockOf,
        broker: Broker,
    ) -> None:
        body, self._file_settings = _split(text)
        self._document = srcmd.read(settings, body)
        self._settings = settings
        self._sandbox = sandbox
        self._session = session
        self._lock_of = lock_of
        self._broker = dataclasses.replace(broker, install=self._pip)
        self._work = WorkContext()
        self._logs = Output(settings.kept_output_limit).stdout

    async def execute(self, order: JsonObject, timeout: float) -> PlanResult:
        """Install the npm packages, and run the cells for at most `timeout` seconds."""
        if wanted := _npm_packages(self._document):
            lock = (await self._lock_of("npm", wanted)).npm_lock
            folder = self._sandbox.workspace(self._session.id).root
            await install_node_lock(self._settings, lock, folder)
        self._started, self._timeout = self._work.clock(), timeout
        may_fail = self._file_settings.may_fail
        cells = _code_cells(self._document)
        inputs = inputs_by_cell(cells, order["arguments"])
        own = {key: value for key, value in order.items() if key != "arguments"}
        seeding = f"__import__('random').seed({await random_seed(self._broker)!r})"
        ran = await self._run(f"{_GUEST}.begin({own!r}); {_FAILURES}.be_strict(); {seeding}")
        if ran.exit_code:
            return self._result(ran)
        value = "None"
        for cell in cells:
            given = inputs.get(cell.id)
            if given and given.assignments:
                ran = await self._set_arguments(given.assignments, order["arguments"])
                if ran.exit_code:
                    message = ran.error.message if ran.error else ran.stderr
                    return dataclasses.replace(self._result(ran), error=message)
                given = None
            if (note := self._broker.note_file_change) and _may_append_unseen(cell):
                for folder in order["writable_folders"]:
                    await note(folder)
            ran = await self._run(cell.content, str(cell.filename), given)
            self._logs.write((ran.stdout + ran.stderr).encode(errors="replace"))
            is_expected = cell.filename in may_fail and ran.error and not ran.timed_out
            if ran.exit_code and not is_expected:
                return self._result(ran, f"The cell {cell.filename} failed.\n")
            value = _LAST_VALUE if _is_python(cell) else repr(_last_printed(ran.stdout))
            if ran.exited:
                break
        room = {"file_bytes": order["file_bytes"]}
        report = f"{_GUEST}.end_notebook({_FAILURES}.end_saved_notebook({value}), {room!r})"
        publish = f"get_ipython().display_pub.publish({report})"
        ran = await self._run(publish, output_limit=self._settings.message_limit)
        if ran.error and ran.error.name in ("ToolError", "FetchError"):
            return self._result(ran)
        if ran.exit_code or not ran.displays:
            return self._result(ran, "The notebook's last value can't be given as JSON.\n")
        with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
            ending = json.loads(ran.displays[-1].data["text/plain"])
            return dataclasses.replace(self._result(ran), success=True, result=ending, error=None)
        return self._result(ran, "The notebook's last value is too large.\n")

    async def _set_arguments(self, assignments: str, arguments: JsonObject) -> CellOutput:
        """Assign the arguments in the kernel, as the types that the parameters cell names."""
        declared = _assignments(_content(self._document, PARAMETERS))
        types = {name: hint for name, hint, *_ in declared if hint and name in arguments}
        return await self._run(f"{assignments}\n{_ARGUMENTS}.convert(globals(), {types!r})")

    async def _run(
        self,
        source: str,
        filename: str = "cell.py",
        inputs: Inputs | None = None,
        output_limit: int | None = None,
    ) -> CellOutput:
        output = Output(output_limit or self._settings.kept_output_limit)
        tsconfig = self._document.extras["srcbook"].get("tsconfig.json")
        cell = Code(
            filename, source, output, self._time_left(), inputs or Inputs(), self._file, tsconfig
        )
        with self._work.entered():
            running = self._session.run_code(cell, self._broker)
            return await self._sandbox.stoppable(running, cell.stop)

    async def _file(self, filename: str) -> str | None:
        return next((c.content for c in self._document.cells if c.filename == filename), None)

    async def _pip(self, packages: list[str]) -> str:
        """Serves `%pip install`. What the notebook lists is there already."""
        listed = _content(self._document, REQUIREMENTS)
        if dependencies.extended(REQUIREMENTS, listed, packages).strip() != listed.strip():
            environment = await self._sandbox.notebook_environment()
            target = self._sandbox.workspace(self._session.id).site_packages(environment.python)
            pins = (await self._lock_of("%pip", packages)).versions
            await install_python(self._settings, packages, target, environment.python, pins=pins)
        return f"Installed: {', '.join(packages)}"

    def _time_left(self) -> float:
        return max(0.001, self._timeout - (self._work.clock() - self._started))

    def _result(self, ran: CellOutput, intro: str = "") -> PlanResult:
        took = (self._work.clock() - self._started) * 1000
        error = intro + ran.stderr
        return PlanResult(False, None, self._logs.text(), error, ran.timed_out, 0, took)


def _split(text: str) -> tuple[str, FileSettings]:
    """The notebook, and the settings on its last line."""
    body, _, last = text.rstrip().rpartition("\n")
    if not (last.startswith(MARK) and last.endswith("-->")):
        return text.rstrip(), FileSettings()
    place = "the runwright:tool comment"
    given = read_object(last.removeprefix(MARK).removesuffix("-->"), place.capitalize())
    return body.rstrip(), code.file_settings(given, place)


def _code_cells(document: Document) -> list[Cell]:
    return [
        Cell(id=str(at), type="code", content=cell.content, filename=cell.filename, version=1)
        for at, cell in enumerate(document.cells)
        if cell.filename and cell.filename not in DEPENDENCY_FILES and cell.content.strip()
    ]


def _content(document: Document, filename: str) -> str:
    return next((cell.content for cell in document.cells if cell.filename == filename), "")


def _npm_packages(document: Document) -> list[str]:
    return sorted(dependencies.node_packages(_content(document, PACKAGE_JSON)))


def _may_append_unseen(cell: Cell) -> bool:
    """Says whether a cell may add to a file, in a language whose file calls nobody watches."""
    return not _is_python(cell) and SCRIPT_APPENDS.search(cell.content) is not None


def _is_python(cell: Cell) -> bool:
    return str(cell.filename).endswith(".py")


def _has_parameters(cell: Cell) -> bool:
    return cell.filename == PARAMETERS or bool(SCRIPT_PARAMETERS.fullmatch(cell.filename or ""))


def _assignments(source: str) -> Iterator[tuple[str, str, ast.expr, str]]:
    """Yield the name, annotation, default and comment of each parameter in a Python cell."""
    source = MAGIC.sub("", source)
    lines = source.split("\n")
    for node in code.parse(source).body:
        if not isinstance(node, ast.Assign | ast.AnnAssign) or node.value is None:
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if isinstance(target, ast.Name) and not target.id.startswith("_"):
            annotation = ast.unparse(node.annotation) if isinstance(node, ast.AnnAssign) else ""
            after = lines[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :].decode()
            yield target.id, annotation, node.value, after.partition("#")[2].strip()


def _python_parameters(source: str) -> JsonObject:
    """Return each parameter's schema. As with papermill, a comment after one describes it."""
    found = {}
    for name, annotation, default, comment in _assignments(source):
        schema = _parameter(annotation, ast.literal_eval, default)
        if text_format := TEXT_FORMATS.get(annotation.rpartition(".")[2]):
            is_optional = schema.get("default", "") is None
            schema |= {"type": ["string", "null"] if is_optional else "string"}
            schema["format"] = text_format
        found[name] = schema | ({"description": comment} if comment else {})
    return found


def _exports(source: str) -> JsonObject:
    found = {}
    for name, annotation, rest in EXPORT.findall(source):
        literal = re.sub(r";\s*(//.*)?$", "", rest[:LONGEST_LITERAL]).strip()
        schema = _parameter(annotation.strip(), json5.loads, literal)
        found[name] = schema | ({"type": "number"} if schema.get("type") == "integer" else {})
    return found


def _parameter(annotation: str, read: Any, literal: Any) -> JsonObject:
    """Return a parameter's schema, typed by its annotation or default. Unknown types take all."""
    schema: JsonObject = {}
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        schema["default"] = json.loads(json.dumps(read(literal), allow_nan=False))
    name = annotation or type(schema.get("default")).__name__
    name = "list" if name.endswith("[]") else re.sub(r"\[.*\]$", "", name)
    return schema | ({"type": JSON_TYPES[name]} if name in JSON_TYPES else {})


def _last_printed(stdout: str) -> Any:
    """Return a script's result: its whole output if that is JSON, or else its last line."""
    for text in (stdout, stdout.rstrip().rpartition("\n")[2]):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text, parse_constant=lambda _: None)
    return stdout.rstrip().rpartition("\n")[2] or None
