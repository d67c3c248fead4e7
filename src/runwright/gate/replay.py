"""Answers the calls of replayed code with the results that its earlier attempts recorded."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict, deque
from typing import TYPE_CHECKING, TypeVar

from runwright.errors import RunwrightError
from runwright.gate.effect import Effect
from runwright.gate.journal import JournalEntry

if TYPE_CHECKING:
    from runwright.gate.approvals.records import Approval

MOST_LISTED = 20

T = TypeVar("T")


class Diverged(RunwrightError):
    """Replayed code did not repeat the writes that it had made or requested before."""


class Replay:
    """Matches calls to earlier ones by tool, arguments and count, in any order.

    An open approval counts as a recorded write. Otherwise, code that makes a different call each
    time would ask again after every answer.
    """

    def __init__(
        self, entries: list[JournalEntry], asked: list[tuple[str, Approval]], stall_seconds: float
    ) -> None:
        made = [each for each in entries if _has_answer(each)]
        self._sent = [each for each in made if _went_out(each)]
        self._made: dict[str, deque[JournalEntry]] = defaultdict(deque)
        self._asked: dict[str, deque[Approval]] = defaultdict(deque)
        for entry in made:
            self._made[entry.fingerprint].append(entry)
        for key, approval in asked:
            self._asked[key].append(approval)
        self._unmatched = len(self._sent) + len(asked)
        self._stall_seconds = stall_seconds
        self._progress = asyncio.Event()
        self._has_diverged = False

    def has_answer(self, effect: Effect) -> bool:
        return _alike(self._made, effect) is not None

    def take_entry(self, effect: Effect) -> JournalEntry | None:
        if not (alike := _alike(self._made, effect)):
            return None
        entry = alike.popleft()
        self._advance(_went_out(entry))
        return entry

    def take_approval(self, effect: Effect) -> Approval | None:
        if not (alike := _alike(self._asked, effect)):
            return None
        self._advance(1)
        return alike.popleft()

    async def catch_up(self, *, is_known: bool) -> None:
        """Delays a write until the code has repeated every recorded write.

        Raises `Diverged` if the code makes no progress in time. A write that an earlier attempt
        requested (`is_known`) is no sign of divergence, so it waits without a limit.
        """
        while self._unmatched and not self._has_diverged:
            progress = self._progress
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(progress.wait(), None if is_known else self._stall_seconds)
            if not progress.is_set():
                self._has_diverged = True
                self._advance(0)
        self.check()

    def check(self) -> None:
        if self._unmatched or self._has_diverged:
            self._has_diverged = True
            raise Diverged(self._explain())

    def _advance(self, matched: int) -> None:
        self._unmatched -= matched
        self._progress.set()
        self._progress = asyncio.Event()

    def _explain(self) -> str:
        missed = [each.name for left in self._made.values() for each in left if _went_out(each)]
        missed += [each.name for left in self._asked.values() for each in left]
        sent = [f"{each.name} {each.arguments} ({each.outcome})" for each in self._sent]
        return (
            "The code was run again after a wait or a restart, and diverged: it didn't make these "
            f"calls with the same arguments: {_listed(missed)}. Nothing new was sent. "
            f"Sent before: {_listed(sent)}. Get what changes between runs, such as the time, "
            "with `await once(NAME, FUNCTION)` from sandbox_py."
        )


def _alike(recorded: dict[str, deque[T]], effect: Effect) -> deque[T] | None:
    """Returns the unmatched records of this effect, if there are any."""
    return recorded.get(effect.fingerprint) or None if recorded else None


def _has_answer(entry: JournalEntry) -> bool:
    """Says whether a replay reuses the entry. Policy refusals and cut-off reads are redone."""
    return bool(entry.fingerprint) and not (entry.read_only and entry.outcome == "unknown")


def _went_out(entry: JournalEntry) -> bool:
    return not entry.read_only and entry.outcome != "refused"


def _listed(texts: list[str]) -> str:
    more = f"; and {len(texts) - MOST_LISTED} more" if len(texts) > MOST_LISTED else ""
    return "; ".join(texts[:MOST_LISTED]) + more or "none"
