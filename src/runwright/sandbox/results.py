"""What comes back from the sandbox."""

from dataclasses import dataclass, field
from typing import Any

TIMEOUT_EXIT_CODE = 124
STOPPED_EXIT_CODE = 130


@dataclass(frozen=True)
class Display:
    """A rich output, as a Jupyter MIME bundle: images in base64. It is untrusted."""

    data: dict[str, Any]
    is_value: bool = False
    """It is the cell's last expression."""
    stdout_offset: int = 0
    """How many characters of stdout came before it."""
    stderr_offset: int = 0
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    """A later display with this id replaces `data` and `metadata`, also from another cell."""


@dataclass(frozen=True)
class RaisedError:
    name: str
    message: str
    missing_module: str | None = None
    """The module that an import didn't find."""
    missing_file: str | None = None
    """The path that couldn't be opened, as the code gave it."""


@dataclass(frozen=True)
class CellResult:
    stdout: str
    stderr: str
    """Ends with the traceback, or with a line on why the cell was ended."""
    exit_code: int
    duration_ms: float
    timed_out: bool = False
    stopped: bool = False
    truncated: bool = False
    """The middle of a stream, or some displays, went past `kept_output_limit`."""
    displays: list[Display] = field(default_factory=list)
    error: RaisedError | None = None
    """The exception that ended a Python cell."""
    restored: bool = False
    """The kernel died, and a fresh one has the variables from before the cell."""
    lost: list[str] = field(default_factory=list)
    """The variables that didn't come back, after a crash, an eviction or the server's restart."""
    notice: str | None = None
    """Says that the kernel took over an earlier one's variables, or that a `!command` failed."""
    exited: bool = False
    """The cell ended with `sys.exit` or `exit`."""
    updates: list[Display] = field(default_factory=list)
    """The last content for each display id that the cell used. Earlier cells' displays follow."""
    widgets: dict[str, Any] = field(default_factory=dict)
    """The widget models that the cell made or changed, by id, as an `.ipynb` stores them."""

    @property
    def value(self) -> str | None:
        """The last expression as text."""
        texts = (shown.data.get("text/plain") for shown in self.displays if shown.is_value)
        return next((text for text in texts if isinstance(text, str)), None)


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
