"""Writes a task as notebook cells, which repeat its steps with no model.

Text from the user, the model or a tool only ever stands in a code fence or a Python literal.
"""

import ast
import contextlib
import logging
import pprint
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from sqlalchemy import Connection

from runwright.errors import RunwrightError
from runwright.gate.run_journal import JournalEntry
from runwright.notebooks.model import REQUIREMENTS, CellOutput, Display, NewCell
from runwright.notebooks.service import Notebooks
from runwright.planner.records import Step, TaskRecord
from runwright.planner.samples import fitted, one_line, to_json
from runwright.runs.records import Run
from runwright.sandbox.broker import Change
from runwright.settings.sandbox import SandboxSettings
from runwright.unicode import without_surrogates

TITLE_WIDTH = 100
QUOTED_BYTES = 20_000
STOPPED = "-stopped"
STARTS_LOOP = re.compile(r"asyncio\.run\(|run_until_complete\(")
STATEMENT = re.compile(r"^[^#\s]", re.MULTILINE)
# Indenting keeps the comments, but it changes strings of several lines, and a function can't hold
# every import. Such code is written anew from its syntax tree.
CANNOT_INDENT = re.compile(
    rf"""\"{{3}}|'{{3}}|\\\n|import\s*\*|__future__|\f|{STARTS_LOOP.pattern}"""
)
INTRODUCTION = """\
Run this notebook to do the task's steps again, with no model and no budget. **Its tool calls are \
real: a step that sent or changed something will do so again**, and says so above its cell. Values \
that the model wrote into a step stay as they are until you edit them. Steps that failed are kept \
as text, and don't run."""
SETUP = "import asyncio\nimport json\n\nfrom sandbox_py import call_tool, outputs, spawn"

logger = logging.getLogger(__name__)


class TaskNotebook:
    """The notebook of one task. Cells have fixed ids, so a resumed task adds only missing ones."""

    def __init__(self, settings: SandboxSettings, notebooks: Notebooks, run: Run) -> None:
        self.id = f"task-{run.id}"
        self._settings = settings
        self._notebooks = notebooks
        self._run = run
        self._is_writable = True

    async def create(self, tasks: Sequence[TaskRecord]) -> None:
        """Creates the notebook, with the steps of earlier tasks. This run's task is the last."""
        title = one_line(tasks[0].task, TITLE_WIDTH) or "Task"
        cells = _opening_cells(tasks[0], self._settings.plan_packages)
        with self._unless_refused():
            await self._notebooks.create(
                self._run.user, title, "python", cells=cells, notebook_id=self.id
            )
        for number, (earlier, task) in enumerate(pairwise(tasks), 1):
            for step in earlier.steps:
                if step.output:
                    await self.add_step(step.model_copy(update={"id": f"task-{number}-{step.id}"}))
            heading, ending = "## The task is continued", _quoted(earlier.ending)
            await self._add([_text(f"task-{number + 1}", heading, ending, *_asked(task))])

    async def add_step(self, step: Step) -> None:
        if self._run.attempt > 1:
            with contextlib.suppress(RunwrightError):
                await self._notebooks.delete_cell(
                    self._run.user, self.id, step.id + STOPPED, keep=False
                )
        await self._add(_step_cells(step, self._settings.source_limit))

    def adding(self, step: Step) -> Change:
        """Returns the change that adds a step's cells, for the transaction that stores the step."""
        cells = _step_cells(step, self._settings.source_limit)

        def add(connection: Connection) -> None:
            if cells and self._is_writable:
                with self._unless_refused():
                    self._notebooks.append_within(connection, self._run.user, self.id, cells)

        return add

    async def add_stopped_step(self, step: Step, calls: Sequence[JournalEntry]) -> None:
        """Shows what an interrupted step had sent. A resumed task replaces this cell."""
        tried = _quoted(step.command.get("code") or to_json(step.command))
        writes = [f"{call.name} {to_json(call.arguments)}" for call in calls if call.may_have_acted]
        sent = ["These calls had gone out:", _quoted("\n".join(writes))] if writes else []
        parts = [f"## Step {step.number}", _quoted(step.title), tried, "It was stopped.", *sent]
        await self._add([_text(step.id + STOPPED, *parts)])

    async def add_ending(self, text: str, *, success: bool) -> None:
        heading = "## Result" if success else "## The task did not finish"
        await self._add([_text("result", heading, _quoted(text))])

    async def _add(self, cells: list[NewCell]) -> None:
        if cells and self._is_writable:
            with self._unless_refused():
                await self._notebooks.append_cells(self._run.user, self.id, cells)

    @contextlib.contextmanager
    def _unless_refused(self) -> Iterator[None]:
        """Stops writing if the notebook is full or deleted, and lets the task go on."""
        try:
            yield
        except RunwrightError as error:
            self._is_writable = False
            logger.warning("notebook incomplete: %s", error, extra=self._run.log_fields)


def _asked(task: TaskRecord) -> list[str]:
    texts = [task.task, to_json(task.context)] if task.context else [task.task]
    return [_quoted(text) for text in texts]


def _opening_cells(task: TaskRecord, packages: list[str]) -> list[NewCell]:
    needed = NewCell(id="packages", type="code", filename=REQUIREMENTS, content="\n".join(packages))
    return [
        _text("task", "## Task", *_asked(task), INTRODUCTION),
        *([needed] if packages else []),
        NewCell(id="setup", type="code", filename="setup.py", content=SETUP),
    ]


def _step_cells(step: Step, size_limit: int) -> list[NewCell]:
    if step.type in ("fail", "question", "report") or (step.type == "finish" and step.success):
        return []  # The closing cell has their text.
    about = [f"## Step {step.number}", _quoted(f"{step.title}\n\n{step.reasoning}".strip())]
    source = _source(step)
    if source and len(source.encode()) <= size_limit:
        code = NewCell(
            id=step.id, type="code", filename=f"{step.id}.py", content=source, output=_output(step)
        )
        return [_text(f"{step.id}-note", *about, *_warnings(step)), code]
    if step.type == "read" and step.success:
        return [_text(step.id, *about)]
    if step.type == "search" and step.success:
        found = "\n".join(tool["signature"] for tool in step.output["tools"])
        return [_text(step.id, *about, _quoted(found or "No tools were found."))]
    tried = step.command.get("code") or to_json(step.command)
    too_large = ["It is too large or too deeply nested for a cell."]
    why = ["It failed:", _quoted(step.error)] if step.error else too_large
    return [_text(step.id, *about, *([_quoted(tried)] if step.command else []), *why)]


def _source(step: Step) -> str | None:
    """Returns the code of a step's cell, or None if the step is not to be run again."""
    name, key = step.id.replace("-", "_"), step.output_key
    if step.type == "sandbox" and key:
        try:
            definition, call = _as_function(name, step.command["code"])
        except RecursionError:
            return None
        return f"{definition}\n\n\noutputs[{key!r}] = {call}\noutputs[{key!r}]"
    # A call whose outcome is unknown gets a cell too, but a repeat of that call doesn't.
    is_meant = any(call.outcome == "unknown" and not call.repeats for call in step.tool_calls)
    if step.type == "tool" and (key or (is_meant and step.tool_calls[-1].may_have_acted)):
        provider, tool, arguments = (step.command[key] for key in ("provider", "tool", "arguments"))
        lines = [
            f"arguments = {pprint.pformat(arguments, width=88, sort_dicts=False)}",
            f"result = await call_tool({provider!r}, {tool!r}, arguments)",
            "assert result['successful'], result['error']",
            *([f"outputs[{key!r}] = result"] if key else []),
            "result['data']",
        ]
        return "\n".join(lines)
    return None


def _as_function(name: str, code: str) -> tuple[str, str]:
    """Wraps a step's code in a function. Returns the definition, and the expression to call it."""
    header, call = f"async def {name}():", f"await {name}()"
    if not CANNOT_INDENT.search(code) and STATEMENT.search(code):
        lines = (f"    {line}" if line else "" for line in code.strip().split("\n"))
        return "\n".join([header, *lines]), call
    statements = ast.parse(code).body
    outside = [each for each in statements if _is_barred_from_functions(each)]
    inside = [each for each in statements if each not in outside] or [ast.Pass()]
    if STARTS_LOOP.search(code) and _compiles(f"def {name}():", inside):
        header, call = f"def {name}():", f"{name}()"
    tree = _function(header, inside)
    tree.body[:0] = outside
    return ast.unparse(tree), call


def _is_barred_from_functions(statement: ast.stmt) -> bool:
    match statement:
        case ast.ImportFrom(module="__future__") | ast.ImportFrom(names=[ast.alias(name="*")]):
            return True
    return False


def _function(header: str, body: list[ast.stmt]) -> ast.Module:
    tree: Any = ast.parse(f"{header} pass")
    tree.body[0].body = body
    return ast.fix_missing_locations(ast.Module(tree.body, []))


def _compiles(header: str, body: list[ast.stmt]) -> bool:
    try:
        compile(_function(header, body), "step", "exec")
    except SyntaxError:
        return False
    return True


def _warnings(step: Step) -> list[str]:
    """Returns the paragraphs that warn of a step's writes."""
    acting = [call for call in step.tool_calls if call.may_have_acted]
    if not acting:
        return []
    names = "\n".join(dict.fromkeys(call.name for call in acting))
    warnings = [
        "**Running this calls these again. They may send or change things:**",
        _quoted(names),
    ]
    if doubtful := [call for call in acting if call.outcome == "unknown"]:
        warnings.append("In the task, a call here got no answer. It may have taken effect.")
    if any(call.repeats for call in doubtful):
        warnings.append("**An earlier step makes the same call.** The task held this one back.")
    return warnings


def _output(step: Step) -> CellOutput:
    result = step.output
    value = result.get("sample", result.get("data"))
    text = pprint.pformat(value, width=88, sort_dicts=False)
    return CellOutput(
        stdout=result.get("printed", ""),
        stderr=step.error or "",
        exit_code=0 if step.success else 1,
        displays=[] if value is None else [Display(data={"text/plain": text}, is_value=True)],
    )


def _text(cell_id: str, *paragraphs: str) -> NewCell:
    return NewCell(id=cell_id, type="markdown", content="\n\n".join(paragraphs))


def _quoted(text: str) -> str:
    text = fitted(without_surrogates(text), QUOTED_BYTES)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"
