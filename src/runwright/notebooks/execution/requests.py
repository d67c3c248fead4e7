"""Requests that only a notebook's kernel owner can carry out. They travel to it as JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from runwright import tracing
from runwright.json_values import JsonObject
from runwright.notebooks.model import FileChunk, FileListing, Inputs, Language, Record
from runwright.work import current_scopes, innermost

CELL, RUN_ALL_CELL = "cell", "run_all_cell"
"""The kinds of a cell's operation: one that was asked for alone, and one of a run of all cells."""

OutputListener = Callable[[str, bytes], None]
"""Is given each piece of "stdout" and "stderr" as it comes."""


@dataclass(frozen=True)
class Caller:
    """Who makes a request."""

    on_page: bool = False
    """A person on the page, who may use an agent's kernel whatever its rights are."""
    listener: OutputListener | None = None
    """Is given a cell's output as it comes, if the cell runs in this process."""


def notebook_scope(notebook_id: str) -> str:
    return f"notebook:{notebook_id}"


def kernel_scope(notebook_id: str) -> str:
    return f"kernel:{notebook_id}"


def cell_scopes(notebook_id: str, cell_id: str, filename: str) -> list[str]:
    """Name the scopes of a cell's approvals. A Python cell that waits holds up the others."""
    shared = [kernel_scope(notebook_id)] if filename.endswith(".py") else []
    return [*shared, f"cell:{notebook_id}/{cell_id}"]


class FileRequest(Record):
    action: Literal["list", "read", "write", "finish", "abort", "delete"]
    path: str
    offset: int = 0
    length: int = 0
    """How much to read, or the size of an upload where that is known."""
    upload: str = ""
    data: bytes = b""


class KernelRequest(Record):
    kind: Literal["execute", "stop", "install", "restart", "discard", "file"]
    notebook_id: str
    cell_id: str = ""
    timeout: float | None = None
    file: FileRequest | None = None
    inputs: Inputs | None = None
    packages: list[str] = Field(default_factory=list)
    language: Language | None = None
    rights: JsonObject | None = None
    """The caller's rights, which the kernel must not exceed. None for a person on the page."""
    task: str | None = Field(default_factory=lambda: innermost(current_scopes(), "task"))
    """The MCP task that asks, by which any process finds the cell's approvals."""
    trace: str | None = Field(default_factory=tracing.current)


class KernelReply(Record):
    versions: list[str] = Field(default_factory=list)
    listing: FileListing | None = None
    chunk: FileChunk | None = None
