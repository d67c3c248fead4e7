"""Notebooks and cells, as the service takes and gives them, and what a cell's filename means."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Literal

from pydantic import Field

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.sandbox.results import CellOutput as CellOutput
from runwright.sandbox.results import Display as Display
from runwright.sandbox.results import FileInfo as FileInfo
from runwright.sandbox.results import RaisedError as RaisedError
from runwright.sandbox.results import Record as Record

Language = Literal["typescript", "javascript", "python"]
CellType = Literal["code", "markdown", "raw"]
Format = Literal["srcmd", "ipynb", "html"]
Replace = Literal["seen", "unedited", "any"]
"""Which notebook file an export may replace: only one that is as this notebook last read or wrote
it, also one that it never read or wrote, or any.
"""
Author = Literal["person", "agent", "program"]
"""Who edits a cell: on the page, over MCP, or from Python."""
Stale = Literal["imported", "skipped", "restarted"]
"""Why an output may be out of date: it came with the file, a later run of all cells ended before
its cell, or the kernel was restarted.
"""
SKIP_TAG = "skip-execution"
RAISES_TAG = "raises-exception"

PACKAGE_JSON = "package.json"
REQUIREMENTS = "requirements.txt"
DEPENDENCY_FILES = (PACKAGE_JSON, REQUIREMENTS)

LANGUAGES: dict[str, Language] = {
    **dict.fromkeys(("ts", "cts", "mts"), "typescript"),
    **dict.fromkeys(("js", "cjs", "mjs"), "javascript"),
    "py": "python",
}
EXTENSIONS: dict[Language, str] = {"typescript": "ts", "javascript": "js", "python": "py"}
CODE_FILE = re.compile(rf"[A-Za-z0-9_-]{{1,200}}\.({'|'.join(LANGUAGES)})")


def tags_in(extras: JsonObject) -> list[str]:
    return list(extras.get("metadata", {}).get("tags", []))


class FileListing(Record):
    files: list[FileInfo]
    truncated: bool


class FileChunk(Record):
    data: bytes
    size: int
    """The size of the whole file."""
    is_text: bool
    version: str
    """Changes when the file does."""


class NewCell(Record):
    """A cell that is yet to be stored. Code without a filename gets one."""

    type: CellType
    content: str
    filename: str | None = None
    id: str | None = None
    output: CellOutput | None = None
    extras: JsonObject = Field(default_factory=dict)
    """What a file held for this cell that runwright keeps but doesn't use."""

    @property
    def tags(self) -> list[str]:
        return tags_in(self.extras)


class Cell(Record):
    id: str
    type: CellType
    content: str
    filename: str | None
    version: int
    """Goes up with each change of `content`, or of the filename's extension."""
    output: CellOutput | None = None
    """The output, clipped to `result_output_limit`. Only `Changes` has it, `queued` and `stale`."""
    tags: list[str] = Field(default_factory=list)
    """A code cell's tags, from an `.ipynb`."""
    unread: bool = False
    """A person has changed the cell on the page since an agent last read it."""
    queued: bool = False
    """The cell has been asked to run, and has not ended."""
    stale: Stale | None = None

    def failed(self, output: CellOutput) -> bool:
        """Whether that output fails a run of all cells."""
        is_expected = RAISES_TAG in self.tags and output.error is not None
        return not output.success and not (
            is_expected and not output.timed_out and not output.stopped
        )


class Inputs(Record):
    """A run's parameters, as code for one cell."""

    assignments: str = ""
    """Python code that runs just before the cell."""
    modules: dict[str, str] = Field(default_factory=dict)
    """Modules that a script imports in place of the cells with the same filenames."""


class HistoryEntry(Record):
    """A cell as it was before it was changed or deleted, or an edit that was never saved."""

    id: int
    cell_id: str
    type: CellType
    filename: str | None
    version: int
    content: str
    deleted: bool
    replaced_at: datetime
    author: Author | None = None
    """Who wrote this text. None if it came with the notebook, or was stored by 0.2.0 or earlier."""
    unsaved: bool = False
    """A person typed this on the page, and then chose another version or deleted the cell."""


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
    """The ids of the cells that are running or queued, in the notebook's order."""

    running: list[str]
    queued: list[str]


class KernelStatus(Record):
    is_busy: bool
    """A cell is running, or waiting to."""
    place: Literal["nowhere", "here", "elsewhere"]
    """Where the live process that owns the kernel is. `here` is this process."""
    differences: list[str] | None
    """The flags in which the kernel owner differs from this process. None if they are unknown."""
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
    extras: JsonObject = Field(default_factory=dict)
    """The file's own metadata, under `srcbook` or `jupyter`, and the `folder` that it was in.
    `digests` has the SHA-256 of each file that the notebook was read from or written to, by path.
    """


def check_filename(filename: str) -> None:
    if filename not in DEPENDENCY_FILES and not CODE_FILE.fullmatch(filename):
        raise InvalidInput(
            f"{filename[:80]!r} is not a valid filename. Use letters, digits, _ and -, then one of "
            f".{' .'.join(LANGUAGES)}; or {PACKAGE_JSON} or {REQUIREMENTS} to list dependencies."
        )


def language_of(filename: str) -> Language:
    """The language of a code cell, or the one whose packages a dependency cell lists."""
    if filename in DEPENDENCY_FILES:
        return "python" if filename == REQUIREMENTS else "javascript"
    return LANGUAGES[filename.rpartition(".")[2]]


def dependency_file(language: Language) -> str:
    return REQUIREMENTS if language == "python" else PACKAGE_JSON


def numbered_filename(language: Language, number: int) -> str:
    return f"cell{number}.{EXTENSIONS[language]}"


def free_filename(language: Language, last: int, taken: Callable[[str], bool]) -> tuple[str, int]:
    """Give the first free `cellN` filename after number `last`, and its number."""
    number = last + 1
    while taken(numbered_filename(language, number)):
        number += 1
    return numbered_filename(language, number), number
