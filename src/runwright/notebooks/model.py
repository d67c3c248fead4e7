"""Notebooks, cells and outputs, as the service takes and gives them."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from runwright.notebooks.display_text import display_text

Language = Literal["typescript", "javascript", "python"]
CellType = Literal["code", "markdown", "raw"]
Format = Literal["srcmd", "ipynb", "html"]
Author = Literal["person", "agent", "program"]
"""Who edits a cell: on the page, over MCP, or from Python."""
Stale = Literal["imported", "skipped", "restarted"]
"""An output came with the file, or since then a run of all cells ended before its cell, or the
kernel was restarted."""
SKIP_TAG = "skip-execution"
RAISES_TAG = "raises-exception"


def tags_in(extras: dict[str, Any]) -> list[str]:
    return list(extras.get("metadata", {}).get("tags", []))


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, defer_build=True, ser_json_bytes="base64", val_json_bytes="base64"
    )


class Display(Record):
    """A rich output. Guest code or a file made it, so it is untrusted."""

    data: dict[str, Any]
    """A Jupyter MIME bundle. Every value but a JSON type's is text; images are in base64."""
    is_value: bool = False
    stdout_offset: int = 0
    """How many characters of the whole stdout came before it."""
    stderr_offset: int = 0
    metadata: dict[str, Any] = Field(default_factory=dict)
    display_id: str | None = None
    """A later display with this id, also of another cell, replaces its content."""

    @property
    def text(self) -> str:
        return display_text(self.data)


class RaisedError(Record):
    name: str
    message: str


class FileInfo(Record):
    path: str
    """From the notebook's working folder."""
    size: int


class FileListing(Record):
    files: list[FileInfo]
    truncated: bool


class FileChunk(Record):
    data: bytes
    size: int
    """Of the whole file."""
    is_text: bool
    version: str
    """Changes when the file does."""


class CellOutput(Record):
    """What a cell's latest run gave, or has given so far."""

    state: Literal["running", "finished", "interrupted"] = "finished"
    stdout: str = ""
    stderr: str = ""
    exit_code: int | None = 0
    """None while it runs."""
    duration_ms: float = 0
    timed_out: bool = False
    stopped: bool = False
    truncated: bool = False
    displays: list[Display] = Field(default_factory=list)
    error: RaisedError | None = None
    restored: bool = False
    """The kernel died, and a fresh one has the variables from before the cell."""
    lost: list[str] = Field(default_factory=list)
    """The variables that didn't come back after a crash, an eviction or the server's restart."""
    files: list[FileInfo] = Field(default_factory=list)
    """Those that it made or changed in the working folder."""
    exited: bool = False
    """It ended with `sys.exit`."""
    notice: str | None = None
    """What the reader should know besides, such as that earlier variables are gone."""
    cell_version: int = 1
    """The version of the cell that ran."""
    execution_count: int | None = None
    jupyter: list[dict[str, Any]] | None = None
    """The outputs exactly as an opened `.ipynb` had them."""
    widgets: dict[str, Any] = Field(default_factory=dict)
    """The state of the Jupyter widgets that it made or changed, by id."""

    @property
    def success(self) -> bool:
        return self.exit_code == 0

    @property
    def value(self) -> str | None:
        """A Python cell's last expression, as text."""
        return next((shown.text for shown in self.displays if shown.is_value), None)

    def with_notice(self, notice: str | None) -> Self:
        both = " ".join(filter(None, (self.notice, notice)))
        return self.model_copy(update={"notice": both or None})


class NewCell(Record):
    """A cell that is yet to be stored. Code without a filename gets one."""

    type: CellType
    content: str
    filename: str | None = None
    id: str | None = None
    output: CellOutput | None = None
    extras: dict[str, Any] = Field(default_factory=dict)
    """What a file held for this cell that runwright only carries."""

    @property
    def tags(self) -> list[str]:
        return tags_in(self.extras)


class Cell(Record):
    id: str
    type: CellType
    content: str
    filename: str | None
    version: int
    """Goes up with each change of `content`."""
    output: CellOutput | None = None
    """Clipped to `result_output_limit`. Filled only where outputs were asked for."""
    tags: list[str] = Field(default_factory=list)
    """A code cell's tags, from an `.ipynb`."""
    unread: bool = False
    """A person has changed it on the page since it was last given out over MCP."""
    queued: bool = False
    """It has been asked to run, and has not ended. Filled where outputs are."""
    stale: Stale | None = None
    """Filled where outputs are."""

    def failed(self, output: CellOutput) -> bool:
        """Whether that output fails a run of all cells."""
        is_expected = RAISES_TAG in self.tags and output.error is not None
        return not output.success and not (
            is_expected and not output.timed_out and not output.stopped
        )


class Inputs(Record):
    """A run's parameters, as code for one cell."""

    assignments: str = ""
    """Python that runs just before it."""
    modules: dict[str, str] = Field(default_factory=dict)
    """What a script imports under these filenames, in place of any cell."""


class HistoryEntry(Record):
    """A cell as it was before it was changed or deleted."""

    id: int
    cell_id: str
    type: CellType
    filename: str | None
    version: int
    content: str
    deleted: bool
    replaced_at: datetime


class Notebook(Record):
    id: str
    title: str
    language: Language
    cell_count: int
    revision: int
    """Goes up with every change, outputs included."""
    updated_at: datetime


class NotebookPage(Record):
    notebooks: list[Notebook]
    total: int


class Activity(Record):
    """Cell ids, in the notebook's order."""

    running: list[str]
    queued: list[str]


class KernelStatus(Record):
    is_busy: bool
    """A cell is running, or waiting to."""
    place: Literal["nowhere", "here", "elsewhere"]
    """Whether a live process holds the kernel, and whether that is this one."""
    differences: list[str] | None
    """That process's settings where they aren't ours, as flags. None if they are unknown."""
    restarted_at: datetime | None


class Changes(Record):
    """What is new since a revision. Ask again with `notebook.revision`."""

    notebook: Notebook
    order: list[str] | None
    """All cell ids in order, if a cell was added, moved or deleted."""
    cells: list[Cell]
    """The cells whose content or output changed."""


class Document(Record):
    """A whole notebook, on its way from or to a file."""

    title: str
    language: Language
    cells: list[NewCell]
    extras: dict[str, Any] = Field(default_factory=dict)
    """The file's own metadata, under `srcbook` or `jupyter`, and the `folder` that it was in."""
