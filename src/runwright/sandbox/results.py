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


@dataclass(frozen=True)
class RaisedError:
    name: str
    message: str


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
    """The kernel died, and its standby took over with the variables from before the cell."""
    notice: str | None = None
    """Set once when earlier variables are gone, for instance after an eviction."""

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
