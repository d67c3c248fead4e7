"""The `notebooks` toolset, and the results and shared arguments of its tools."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from runwright.json_values import OMIT_IF_EMPTY, OMIT_IF_NONE
from runwright.notebooks import model
from runwright.notebooks.outputs import clipped, readable, shorten
from runwright.server.toolset import Arguments, Toolset
from runwright.server.waiting import MayWait, State
from runwright.settings.group import AnyCase

toolset = Toolset(
    instructions="For a notebook of Python, TypeScript or JavaScript: notebook_create, then "
    "cell_create with run=true. Python variables last; TS and JS cells start fresh and import one "
    "another by filename, which runs the imported cell again. deps_install adds packages."
)

Language = Annotated[model.Language, AnyCase]


class CamelArguments(Arguments):
    model_config = ConfigDict(alias_generator=to_camel)


class NotebookRef(CamelArguments):
    session_id: str


class CellRef(NotebookRef):
    cell_id: str


class CamelResult(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)


class Acknowledged(CamelResult):
    success: bool


class NotebookInfo(CamelResult):
    session_id: str
    title: str
    language: model.Language
    cell_count: int
    updated_at: datetime

    @classmethod
    def of(cls, notebook: model.Notebook) -> Self:
        return cls(session_id=notebook.id, **notebook.model_dump(exclude={"id", "revision"}))


class CellInfo(CamelResult):
    id: str
    type: model.CellType
    content: str | None = OMIT_IF_NONE
    filename: str | None
    version: int

    @classmethod
    def of(cls, cell: model.Cell, *, echo: bool = True) -> Self:
        return cls.model_validate(cell.model_dump(exclude=None if echo else {"content"}))


class HistoryItem(CamelResult):
    id: int
    cell_id: str
    filename: str | None
    version: int
    content: str
    deleted: bool
    replaced_at: datetime
    author: str | None
    unsaved: bool


class History(Acknowledged):
    entries: list[HistoryItem]


class Created(Acknowledged):
    session: NotebookInfo


class Opened(Created):
    cells: list[CellInfo]
    running: list[str]
    queued: list[str]


class NotebookList(Acknowledged):
    notebooks: list[NotebookInfo]
    total: int
    limit: int
    offset: int


class ExportedNotebook(Acknowledged):
    markdown: str | None = OMIT_IF_NONE
    ipynb: str | None = OMIT_IF_NONE
    html: str | None = OMIT_IF_NONE
    path: str | None = OMIT_IF_NONE


class Edited(Acknowledged):
    cell: CellInfo


class Followable(Acknowledged):
    state: State = "finished"
    execution_id: str | None = OMIT_IF_NONE


class Installed(Followable):
    installed: list[str]
    versions: list[str]


class CellReport(MayWait, Acknowledged):
    state: State
    stdout: str
    stderr: str
    exit_code: int | None
    execution_time: float
    timed_out: bool
    truncated: bool
    value: str | None
    restored: bool
    files: list[model.FileInfo] = OMIT_IF_EMPTY
    lost: list[str] = OMIT_IF_EMPTY
    exited: bool = Field(False, exclude_if=lambda exited: not exited)
    displays: list[str] = OMIT_IF_EMPTY
    notice: str | None = OMIT_IF_NONE

    @classmethod
    def of(cls, output: model.CellOutput, limit: int | None, **more: object) -> Self:
        """Report an output, with each text and the joined displays clipped to `limit`."""
        if limit is not None:
            output = clipped(output, limit)
        displays = [shown.text for shown in output.displays if not shown.is_value]
        too_many = limit is not None and sum(len(text) + 1 for text in displays) > limit + 1
        if limit is not None and too_many:
            displays = [shorten("\n".join(displays), limit)]
        fields = dict(output) | {
            "success": output.success,
            "state": "running" if output.state == "running" else "finished",
            "execution_time": round(output.duration_ms, 3),
            "truncated": output.truncated or too_many,
            "value": output.value,
            "displays": displays,
        }
        return cls.model_validate(fields | more)


class Executed(CellReport):
    cell_id: str


class EditedAndRun(CellReport):
    cell: CellInfo


class CellExecution(Executed):
    filename: str


class NotebookExecution(MayWait, Followable):
    cells: list[CellExecution]
    failed_cell_id: str | None

    @classmethod
    def of(cls, ran: list[tuple[model.Cell, model.CellOutput]], limit: int | None) -> Self:
        """Report a run of all cells. `limit` spares failed cells, whose tracebacks matter."""
        failed = next((cell.id for cell, output in ran if cell.failed(output)), None)
        cells = [
            CellExecution.of(
                output, limit if output.success else None, cell_id=cell.id, filename=cell.filename
            )
            for cell, output in ran
        ]
        return cls(success=failed is None, cells=cells, failed_cell_id=failed)


def paged_texts(output: model.CellOutput) -> tuple[str, str, str, str]:
    """Give the texts that `cell_output` pages through: stdout, stderr, the value and displays."""
    displays = "\n".join(shown.text for shown in output.displays if not shown.is_value)
    return output.stdout, output.stderr, output.value or "", displays


class OutputPage(CellReport):
    state: Literal["not_run", "running", "waiting", "finished", "interrupted"]  # type: ignore[assignment]
    offset: int
    next_offset: int | None

    @classmethod
    def at(cls, offset: int, output: model.CellOutput | None, limit: int) -> Self:
        """Give one page of each text. Here `success` is about the call, not the cell."""
        state = output.state if output else "not_run"
        output = readable(output or model.CellOutput(exit_code=None))
        texts = paged_texts(output)
        stdout, stderr, value, displays = (text[offset : offset + limit] for text in texts)
        has_more = any(len(text) > offset + limit for text in texts)
        return cls.of(
            output,
            None,
            success=True,
            state=state,
            offset=offset,
            next_offset=offset + limit if has_more else None,
            stdout=stdout,
            stderr=stderr,
            value=None if output.value is None else value,
            displays=[displays] if displays else [],
        )
