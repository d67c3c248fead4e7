"""The interface of a jail back end, which confines guests to their `Grants`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from runwright.sandbox.access import Grants

Step = tuple[str, Any]
"""The name of a function in `guest/confine.py`, and its argument."""


@dataclass(frozen=True)
class Confinement:
    """How one back end starts a jail."""

    launcher: list[str] = field(default_factory=list)
    """The command that goes before the supervisor's."""
    supervisor_steps: list[Step] = field(default_factory=list)
    """What the supervisor applies to itself before it does anything else."""
    child_steps: list[Step] = field(default_factory=list)
    """What each process that it starts applies, before any guest code runs."""
    python_path: list[Path] = field(default_factory=list)
    """Folders for `PYTHONPATH`, with modules that adapt Python to this jail."""
    signal_filter: dict[str, Any] | None = None
    """Set if guests' signals must go through the supervisor. See `guest/signals.py`."""
    temp: Path | None = None
    """Where guests find their temporary folder, if not at its own path."""
    has_own_loopback: bool = False
    """Whether guests may open sockets on a loopback that only this jail can reach."""
    can_move_work: bool = True
    """Whether guests keep their working folder when the host renames it."""


class JailBackend(Protocol):
    name: str

    @property
    def fix(self) -> str:
        """What to do when this back end fails its self-test."""

    def confine(self, access: Grants) -> Confinement:
        """Returns how to enforce `access`. Raises `Unavailable` if this machine can't."""


class NoJail:
    """Lets guest code do all that the user can. Only the limits still hold."""

    name = "none"
    fix = ""

    def confine(self, access: Grants) -> Confinement:
        return Confinement()
