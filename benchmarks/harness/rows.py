"""One line of the table, and what it is held to."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    text: str
    is_met: Callable[["Row"], bool]


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    unit: str = "ms"
    peer: float | None = None
    peer_name: str = ""
    must: Target | None = None
    aim: Target | None = None

    @property
    def ratio(self) -> float:
        """Ours over the peer's."""
        assert self.peer is not None
        return self.ours / self.peer


def within(times: float) -> Target:
    return Target(f"ratio <= {times:g}", lambda row: row.ratio <= times)


def faster(times: float) -> Target:
    """For durations."""
    return Target(f"{times:g}x as fast", lambda row: row.ratio <= 1 / times)


def scales(times: float) -> Target:
    """For rates."""
    return Target(f"ratio >= {times:g}", lambda row: row.ratio >= times)


def at_most(value: float) -> Target:
    return Target(f"<= {value:g}", lambda row: row.ours <= value)


def at_least(value: float) -> Target:
    return Target(f">= {value:g}", lambda row: row.ours >= value)
