"""What comes back from the sandbox."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from runwright.sandbox.display_text import display_text

TIMEOUT_EXIT_CODE = 124
STOPPED_EXIT_CODE = 130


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
    missing_module: str | None = Field(None, exclude=True, repr=False)
    """The module that an import didn't find. It serves only for advice, and is not stored."""
    missing_file: str | None = Field(None, exclude=True, repr=False)
    """Likewise, the path that couldn't be opened, as the code gave it."""


class FileInfo(Record):
    path: str
    """From the notebook's working folder."""
    size: int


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
        if not notice:
            return self
        return self.model_copy(update={"notice": " ".join(filter(None, (self.notice, notice)))})


@dataclass(frozen=True)
class PlanResult:
    success: bool
    result: Any
    """What the plan returned, as JSON."""
    logs: str
    """Its stdout and stderr, in order."""
    error: str | None
    """A traceback that names lines of the submitted code, or why the plan was ended."""
    timed_out: bool
    tool_calls: int
    duration_ms: float
