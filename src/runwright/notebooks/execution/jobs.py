"""Work that only the process that holds a notebook can do. Both models are stored as JSON."""

from typing import Literal

from pydantic import Field

from runwright.notebooks.model import CellOutput, Language, Record


class Job(Record):
    kind: Literal["execute", "stop", "install", "restart", "discard"]
    notebook_id: str
    cell_id: str = ""
    timeout: float | None = None
    packages: list[str] = Field(default_factory=list)
    language: Language | None = None


class Answer(Record):
    output: CellOutput | None = None
    versions: list[str] = Field(default_factory=list)
    error_class: str | None = None
    error: str = ""
