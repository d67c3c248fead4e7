"""Tracks work that may wait for a person: a request, a run, an execution or one call.

Pieces of work nest, and a context variable holds the innermost. When the gate makes a call wait,
all the work around that call waits too, so its clocks stop and its slots can go to other work.
No clock here counts the time that the machine sleeps or the process is stopped.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from runwright.rights import Rights

TICK_SECONDS = 0.25
"""How often the clock is read while a time limit runs."""
ASLEEP_AFTER_SECONDS = 1
MOST_NOTICES = 10

_current: ContextVar["WorkContext | None"] = ContextVar("work", default=None)
_last_reading = (time.monotonic(), 0.0)


def awake_seconds() -> float:
    """Returns monotonic seconds that leave out sleep. Read it every `TICK_SECONDS`.

    The system's clocks go on while a process is stopped, and on some systems while the machine
    sleeps. So a long gap between two readings counts as one tick.
    """
    global _last_reading
    (before, awake), now = _last_reading, time.monotonic()
    awake += now - before if now - before < ASLEEP_AFTER_SECONDS else TICK_SECONDS
    _last_reading = (now, awake)
    return awake


class Timer:
    """Like `call_later`, by a clock that leaves out sleep."""

    def __init__(
        self, seconds: float, call: Callable[[], object], clock: Callable[[], float] = awake_seconds
    ) -> None:
        self._call = call
        self._clock = clock
        self._due = clock() + seconds
        self._check_after(seconds)

    def cancel(self) -> None:
        self._handle.cancel()

    def _check_after(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        self._handle = loop.call_later(min(seconds, TICK_SECONDS), self._check)

    def _check(self) -> None:
        if (left := self._due - self._clock()) > 0:
            self._check_after(max(left, TICK_SECONDS / 10))  # The clock may be standing still.
        else:
            self._call()


@dataclass
class TimeLimit:
    """The seconds that some code was given, and the reading of its clock at which they end."""

    seconds: float
    deadline: float
    clock: Callable[[], float]

    @property
    def left(self) -> float:
        return self.deadline - self.clock()


def job_time_limit() -> TimeLimit | None:
    """Returns the limit that ends first, among those of the saved tools around the current work."""
    work = _current.get()
    around = (each for each in (work, *work._around) if each.time_limit) if work else ()
    limits = (each.time_limit for each in around if innermost(each.scopes, "saved"))
    return min(filter(None, limits), key=lambda limit: limit.left, default=None)


def current_scopes() -> list[str]:
    work = _current.get()
    return list(work.scopes) if work else []


def current_part() -> str:
    """Names the innermost item, call of `once` or inner tool around the current work, if any.

    A replay skips such a part once it is done, so what was recorded in it answers no other code.
    """
    work = _current.get()
    return work.part() if work else ""


def current_rights(process: Rights) -> Rights:
    """Returns the rights that both the current work and its process have."""
    return process & given if (given := given_rights()) else process


def given_rights() -> Rights | None:
    """Returns the rights that the current work was given, or None if it is not limited."""
    work = _current.get()
    return work.rights if work else None


def is_dry_run() -> bool:
    return bool((given := given_rights()) and given.dry_run)


def innermost(scopes: tuple[str, ...] | list[str], kind: str) -> str | None:
    """Returns the id in the innermost scope of a kind, such as `7` for `run` and `run:7`."""
    named = (scope.partition(":") for scope in reversed(scopes))
    return next((name for its_kind, _, name in named if its_kind == kind), None)


def job_of(scopes: tuple[str, ...] | list[str]) -> str:
    """Returns the name of the outermost saved tool among the scopes, or "" if there is none."""
    return (innermost(scopes[::-1], "saved") or "").partition("@")[0]


class WorkContext:
    """One piece of work, with its rights and a clock that stops while it waits for a person.

    A scope, such as `run:ID`, names the work. It is stored with each approval requested inside.
    """

    def __init__(
        self,
        *scopes: str,
        is_root: bool = False,
        rights: Rights | None = None,
        on_notice: Callable[[str], object] | None = None,
        part: Callable[[], str] | None = None,
    ) -> None:
        """`on_notice` is given each notice, and the reason for each wait that has one."""
        parent = None if is_root else _current.get()
        around = parent.rights if parent else None
        self.rights: Rights | None = rights & around if rights and around else rights or around
        """None leaves it all of its process's. It never has more than the work around it."""
        self.scopes: tuple[str, ...] = (*parent.scopes, *scopes) if parent else scopes
        self.part: Callable[[], str] = part or (parent.part if parent else str)
        """Gives the name for `current_part`. That of a saved tool changes with its open item."""
        self.listeners: list[Callable[[], object]] = []
        """Called when `is_waiting` or `is_pinned` may have changed."""
        self.notices: list[str] = []
        """What the one who started this work should know, besides its result."""
        self.waiting_since = 0.0
        self.time_limit: TimeLimit | None = None
        """Set for an execution, once its code has started."""
        self._on_notice = on_notice
        self._around: tuple[WorkContext, ...] = (parent, *parent._around) if parent else ()
        self._waits: dict[asyncio.Future[None], str | None] = {}
        self._waited = 0.0
        self._pins = 0
        self._has_ended = False

    @property
    def is_waiting(self) -> bool:
        return bool(self._waits)

    @property
    def waits_for(self) -> str | None:
        """Says what the work waits for, if that is its turn and not a person."""
        return None if None in self._waits.values() else next(iter(self._waits.values()), None)

    @property
    def is_pinned(self) -> bool:
        return self._pins > 0

    def clock(self) -> float:
        """Returns `awake_seconds` that don't advance during a wait."""
        now = awake_seconds()
        return (self.waiting_since if self._waits else now) - self._waited

    @contextlib.contextmanager
    def entered(self) -> Iterator["WorkContext"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def waiting(self, reason: str | None = None) -> Iterator[asyncio.Future[None]]:
        """Marks this work, and the work around it, as waiting for a person or else for `reason`.

        Gives a future that completes if any of that work ends meanwhile.
        """
        ended: asyncio.Future[None] = asyncio.Future()
        chain = (self, *self._around)
        for work in chain:
            if not work._waits:
                work.waiting_since = awake_seconds()
            work._waits[ended] = reason
            if reason and work._on_notice:
                work._on_notice(reason)
        if any(work._has_ended for work in chain):
            ended.set_result(None)
        self._announce()
        try:
            yield ended
        finally:
            for work in chain:
                del work._waits[ended]
                if not work._waits:
                    work._waited += awake_seconds() - work.waiting_since
            self._announce()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the enclosing run from being suspended during the block.

        Use it for what a replay could not resume, such as a write that is being sent.
        """
        self._pin(1)
        try:
            yield
        finally:
            self._pin(-1)

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """Enters the work under an `asyncio.timeout` that goes by the work's own clock."""
        async with asyncio.timeout(None) as limit:
            timer = Timer(seconds, lambda: limit.reschedule(0), self.clock)
            try:
                with self.entered():
                    yield limit
            finally:
                timer.cancel()

    def tell(self, notice: str) -> None:
        """Adds a notice to this work and the work around it, once."""
        for work in (self, *self._around):
            if notice not in work.notices and len(work.notices) < MOST_NOTICES:
                work.notices.append(notice)
                if work._on_notice:
                    work._on_notice(notice)

    def end(self) -> None:
        """Ends the waits inside this work, because no code is left to receive their answers."""
        self._has_ended = True
        for ended in self._waits:
            if not ended.done():
                ended.set_result(None)

    def _pin(self, step: int) -> None:
        for work in (self, *self._around):
            work._pins += step
        self._announce()

    def _announce(self) -> None:
        for work in (self, *self._around):
            for listener in work.listeners:
                listener()


class Slots:
    """Limits how much work runs at once. Work that waits releases its slot, and goes on with none.

    At most `most_waiting` may do so to wait for a person. A wait for a turn has no such limit,
    since the work that it waits for may need a slot.
    """

    def __init__(self, count: int, most_waiting: float) -> None:
        self._free = asyncio.Semaphore(count)
        self._most_waiting = most_waiting
        self._with_slot: set[WorkContext] = set()
        self._may_wait: set[WorkContext] = set()
        self._past_limit: set[WorkContext] = set()

    async def acquire(self, work: WorkContext) -> Callable[[], None]:
        """Waits for a slot, and returns the function that releases it."""

        def free_slot() -> None:
            if work in self._with_slot:
                self._with_slot.remove(work)
                self._free.release()

        def give_away() -> None:
            self._past_limit.discard(work)
            if work.is_waiting and not work.waits_for and work not in self._may_wait:
                has_room = len(self._may_wait) < self._most_waiting
                (self._may_wait if has_room else self._past_limit).add(work)
            if work.is_waiting and work not in self._past_limit:
                free_slot()

        def release() -> None:
            work.listeners.remove(give_away)
            self._may_wait.discard(work)
            self._past_limit.discard(work)
            free_slot()

        await self._free.acquire()
        self._with_slot.add(work)
        work.listeners.append(give_away)
        return release

    def is_held_by(self, work: WorkContext) -> bool:
        return work in self._with_slot

    def has_no_room_for(self, work: WorkContext) -> bool:
        """Says whether the work waits for a person, though `most_waiting` others already may."""
        return work in self._past_limit
