"""The back ends that hold a guest to its `Grants`. A new one is a new file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from runwright.sandbox.access import Grants

Step = tuple[str, Any]
"""The name of a function in `guest/confine.py`, and its argument."""


@dataclass(frozen=True)
class Confinement:
    launcher: list[str] = field(default_factory=list)
    """The command that goes before the supervisor's."""
    supervisor_steps: list[Step] = field(default_factory=list)
    """What the supervisor applies to itself before it does anything else."""
    child_steps: list[Step] = field(default_factory=list)
    """What each process that it starts applies, before any guest code runs."""
    python_path: list[Path] = field(default_factory=list)
    """Folders of modules by which every Python in the jail adapts to it."""
    signal_filter: dict[str, Any] | None = None
    """Set if guests' signals must go through the supervisor. See `guest/signals.py`."""
    temp: Path | None = None
    """Where guests find their temporary folder, if not at its own path."""
    has_own_loopback: bool = False
    """Guests may open sockets, and only this jail reaches what listens there."""


class JailBackend(Protocol):
    name: str

    @property
    def fix(self) -> str:
        """What to do when this back end fails its self-test."""

    def confine(self, access: Grants) -> Confinement:
        """Raises `Unavailable` if this machine can't."""
