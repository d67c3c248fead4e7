"""Work that only the process that holds a notebook can do. The models are stored as JSON."""

from typing import Literal

from pydantic import Field

from runwright.notebooks.model import CellOutput, FileChunk, FileListing, Inputs, Language, Record
from runwright.rights import Rights
from runwright.work import current_scopes, innermost


def notebook_scope(notebook_id: str) -> str:
    return f"notebook:{notebook_id}"


def kernel_scope(notebook_id: str) -> str:
    return f"kernel:{notebook_id}"


def cell_scopes(notebook_id: str, cell_id: str, filename: str) -> list[str]:
    """Of a cell's approvals. One Python cell that waits holds up the others."""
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
    batch: str = ""
    """Under which the asker may have put the cell in the queue."""
    timeout: float | None = None
    file: FileRequest | None = None
    inputs: Inputs | None = None
    packages: list[str] = Field(default_factory=list)
    language: Language | None = None
    profile: Rights | None = None
    """The most that its code may do. None for a person on the page, who takes it as it is."""
    task: str | None = Field(default_factory=lambda: innermost(current_scopes(), "task"))
    """The MCP task that asks, by which any process finds the cell's approvals."""


class KernelReply(Record):
    output: CellOutput | None = None
    versions: list[str] = Field(default_factory=list)
    listing: FileListing | None = None
    chunk: FileChunk | None = None
    error_class: str | None = None
    error: str = ""
