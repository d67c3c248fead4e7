"""An operation as its own process holds it: with its task, its progress and its way to stop."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from runwright import errors
from runwright.errors import RunwrightError
from runwright.operations.records import Ending, Operation
from runwright.operations.states import State

T = TypeVar("T")


class CutShort(RunwrightError):
    """An operation was canceled or interrupted, and not by the one who waits for it."""

    def __init__(self, state: State) -> None:
        super().__init__(f"The work was {state} before it finished. Check, then try again.")
        self.state = state


@dataclass(eq=False, kw_only=True)
class ActiveOperation(Operation, Generic[T]):
    """An operation of this process."""

    parent: "ActiveOperation[Any] | None" = None
    """The operation whose work created it."""
    encode: Callable[[T], str] | None = None
    """Turns its result into the JSON that is stored."""
    progress: Callable[[], str] | None = None
    """Gives what it has so far, as JSON for readers in any process."""
    on_cancel: Callable[[], object] | None = None
    """Cancels its task. Work that must not be interrupted puts its own way to stop here."""
    is_canceled: bool = False
    request: str | None = None
    """What its assignee is asked to do, as JSON."""
    has_row: bool = False
    storing: asyncio.Task[None] | None = None
    """The task that is inserting its row."""
    task: asyncio.Task[T] = field(init=False)

    def cancel(self) -> None:
        if not self.is_canceled and not self.has_ended:
            self.is_canceled = True
            if self.on_cancel:
                self.on_cancel()

    async def result(self) -> T:
        """Wait for the result. Cancelling this wait cancels the operation."""
        try:
            if not self.task.done():
                await asyncio.wait([self.task])
        finally:
            self.cancel()
        if self.task.cancelled():
            raise CutShort(self.state)
        return self.task.result()

    def unfinished_row(self) -> dict[str, Any]:
        """Give the row to insert. If the operation has ended meanwhile, a second write says so."""
        progress = self.progress and self.progress()
        state = "running" if self.has_ended else self.state
        return self.row(state=state, request=self.request, result=progress)

    def success(self, result: T) -> Ending:
        try:
            return Ending("completed", self.encode(result) if self.encode else None)
        except Exception as error:
            return failure(error)


def failure(error: Exception) -> Ending:
    """Describe an error by its nearest class in `runwright.errors`, so a sender can raise it."""
    names = (each.__name__ for each in type(error).__mro__ if hasattr(errors, each.__name__))
    return Ending("failed", None, errors.explain(error), next(names, None))
