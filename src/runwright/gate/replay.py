"""Matches the calls of replayed code to those that its earlier attempts recorded."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from typing import TYPE_CHECKING, TypeVar

from runwright.concurrency import wait_until_set
from runwright.gate.effect import Effect
from runwright.gate.run_journal import JournalEntry
from runwright.work import current_part

if TYPE_CHECKING:
    from runwright.gate.approvals.records import Approval

T = TypeVar("T")


class CatchUp:
    """Lets one task of some code wait while its other tasks catch up with an earlier run."""

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._changed = asyncio.Event()
        self._has_stalled = False

    def note(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def wait(self) -> bool:
        """Waits for the next `note`. If none comes in time, this returns False from then on."""
        changed = self._changed
        if not self._has_stalled:
            await wait_until_set(changed, self._stall_seconds)
            self._has_stalled |= not changed.is_set()
        return changed.is_set()


class Replay:
    """Matches calls to earlier ones by part, tool, arguments and count, in any order."""

    def __init__(
        self, entries: list[JournalEntry], asked: list[tuple[str, Approval]], stall_seconds: float
    ) -> None:
        self.has_approvals = bool(asked)
        """Whether this attempt at the step, or an earlier one, may have left an open approval."""
        self._made: dict[str, deque[JournalEntry]] = defaultdict(deque)
        self._asked: dict[str, deque[Approval]] = defaultdict(deque)
        self._undelivered: set[int] = set()
        """Each recorded call that the code has yet to get, by its place in the finishing order."""
        for entry in filter(_has_answer, entries):
            self._made[entry.part + entry.fingerprint].append(entry)
            self._undelivered.add(entry.finished[1])
        for key, approval in asked:
            self._asked[key].append(approval)
        self._replaceable = {approval.id: (key, approval) for key, approval in asked}
        self._progress = CatchUp(stall_seconds)

    def has_answer(self, effect: Effect) -> bool:
        return _alike(self._made, effect, current_part()) is not None

    def take_entry(self, effect: Effect) -> JournalEntry | None:
        return alike.popleft() if (alike := _alike(self._made, effect, current_part())) else None

    def take_approval(self, effect: Effect) -> Approval | None:
        if not (alike := _alike(self._asked, effect)):
            return None
        self._replaceable.pop(alike[0].id, None)
        self._progress.note()
        return alike.popleft()

    async def take_replaced(self, effect: Effect) -> Approval | None:
        """Returns an approval for the same tool that the code has not asked for again.

        The caller withdraws it if it is pending. An answered one can still be matched.
        """
        assert effect.target
        name = f"{effect.target.server}.{effect.target.tool}"

        def first() -> tuple[str, Approval] | None:
            return next((each for each in self._replaceable.values() if each[1].name == name), None)

        while first() and await self._progress.wait():
            pass
        if (found := first()) is None:
            return None
        key, approval = found
        del self._replaceable[approval.id]
        if approval.state == "pending":
            self._asked[key].remove(approval)
        return approval

    async def wait_for_turn(self, entry: JournalEntry) -> None:
        """Waits until the code has the results that came while this call was in progress."""
        began_after, place = entry.finished
        for earlier in range(began_after + 1, place):
            while earlier in self._undelivered and await self._progress.wait():
                pass
        self._undelivered.discard(place)
        self._progress.note()


def _alike(recorded: dict[str, deque[T]], effect: Effect, part: str = "") -> deque[T] | None:
    """Returns the unmatched records of this effect, if there are any."""
    return recorded.get(part + effect.fingerprint) or None if recorded else None


def _has_answer(entry: JournalEntry) -> bool:
    """Says whether a replay reuses the entry. Policy refusals and cut-off reads are redone."""
    return bool(entry.fingerprint) and not (entry.read_only and entry.outcome == "unknown")
