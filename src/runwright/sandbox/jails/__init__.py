"""The back ends that hold a guest to its `Access`. A new one is a new file."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from runwright.sandbox.access import Access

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


class Jail(Protocol):
    name: str
    fix: str
    """What to do when this back end fails its self-test."""

    def confine(self, access: Access) -> Confinement:
        """Raises `Unavailable` if this machine can't."""
