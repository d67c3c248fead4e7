"""Turns a failed call that the code never looked at into a `ToolError`.

The error is raised when the code reads the result's data, before its next write, or at its end.
A successful result is a plain dict, and nothing is kept about it.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import itertools
import linecache
import math
import opcode
import os
import re
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CoroutineType, FrameType, FunctionType, ModuleType
from typing import Any

from . import sandbox_py, tracebacks
from .sandbox_py import ToolError
from .values import as_json

CHECKS = ("successful", "error", "outcome", "error_code")
"""Code has looked at a failed result once it has read one of these fields."""
READ_WITH_A_CHECK = re.compile(
    rf""".*["']data["'][\])]?\s*(,|or\b)\s*.*["']({"|".join(CHECKS)})["']"""
)
"""Matches `data, error = result["data"], result["error"]` and its like."""
ITERATORS = {type(iter(each)) for each in ([0], (0,), {0}, {0: 0}.values(), {0: 0}.items())}
CONTAINERS = (list, tuple, set, dict, asyncio.Future)
MOST_REASON_CHARACTERS = 3000
MOST_LISTED = 3
MOST_SEARCHED = 20
AWAIT_OR_CANCEL = "Await its task, or cancel it."

_clock = itertools.count(1)
_unchecked: dict[Failure, None] = {}
"""The failures that the code has not looked at, oldest first."""
_in_flight: dict[InFlight, None] = {}
_tasks: dict[Any, None] = {}
"""The tasks that are unfinished, or have raised."""
_reads_count = True
is_strict = False


class Failure:
    """A call that failed or was never awaited."""

    def __init__(self, error: ToolError, stack: list[traceback.FrameSummary] | None = None) -> None:
        self.error = error
        self.task = _current_task()
        self.stack = _call_stack(self.task) if stack is None else stack
        self.came_back_at = next(_clock)
        self.raised_at = math.inf
        self.is_checked = False
        self.awaits_its_turn = False
        _unchecked[self] = None

    def mark_checked(self) -> None:
        # `asyncio.run` takes the repr of its task, and so of its result, without showing it.
        if _reads_count and not self.is_checked and not _is_called_from("_future_repr_info"):
            self.is_checked = True
            _unchecked.pop(self, None)

    def before_data_is_read(self, reader: FrameType, with_a_check: re.Pattern[str]) -> None:
        """Raises, unless the failure is checked or the same statement is about to check it."""
        if self.is_checked or not _reads_count:
            return
        is_pattern = opcode.opname[reader.f_code.co_code[reader.f_lasti]] == "MATCH_KEYS"
        lines = linecache.getlines(reader.f_code.co_filename)[reader.f_lineno - 1 :][:2]
        if not (is_pattern or with_a_check.match("".join(lines))):
            raise self.to_raise()

    def to_raise(self, remark: str = "") -> ToolError:
        self.raised_at = min(self.raised_at, next(_clock))
        error = self.error
        return type(error)(f"{error}\n{remark}".rstrip(), error.outcome, error.error_code)

    def stops(self, writer: Any) -> bool:
        """Whether this failure stops a write by the task `writer`.

        It does if the code that leads to the write had a chance to check the failure. A task that
        runs beside the failed call, as under `asyncio.gather`, had none.
        """
        receiver = next(filter(_is_running, _lineage(self.task)), None)
        started_at = next(_clock)
        for task in _lineage(writer):
            if receiver is None or task is receiver:
                return self.came_back_at < started_at < self.raised_at
            started_at = getattr(task, "_created_at", 0)
        return False

    @property
    def place(self) -> str:
        """The call's file and line, worded as in a traceback so that it is renumbered with one."""
        frames = self.stack[-1:]
        return "".join(f' (File "{each.filename}", line {each.lineno})' for each in frames)


class Failed:
    """The base of what code gets from a failed call: a tool's result, or an HTTP reply."""

    _failure: Failure


class FailedResult(Failed, dict[str, Any]):
    """The result of a tool call that failed. A copy of it is a plain dict."""

    def __init__(self, name: str, result: dict[str, Any]) -> None:
        super().__init__(result)
        outcome = result.get("outcome", "failed")
        what = {"refused": "was refused", "unknown": "got no answer"}.get(outcome, "failed")
        reason = tracebacks.shorten(str(result.get("error")).strip(), MOST_REASON_CHARACTERS)
        error = ToolError(f"{name} {what}: {reason}", outcome, result.get("error_code"))
        self._failure = Failure(error)

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(self._reading(key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._reading(key), default)

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(self._reading(key), *default)

    def __iter__(self) -> Iterator[str]:
        """Makes `dict(result)` and `**result` go through `__getitem__`."""
        return super().__iter__()

    def items(self) -> Any:
        return self._whole().items()

    def values(self) -> Any:
        return self._whole().values()

    def __eq__(self, other: object) -> bool:
        return self._whole() == other

    def __repr__(self) -> str:
        return repr(self._whole())

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return dict, (self._whole(),)

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.pretty(self._whole())

    def _whole(self) -> dict[str, Any]:
        self._failure.mark_checked()
        return dict(super().items())

    def _reading(self, key: str) -> str:
        if key in CHECKS:
            self._failure.mark_checked()
        elif key == "data":
            self._failure.before_data_is_read(sys._getframe(2), READ_WITH_A_CHECK)
        return key


class InFlight:
    """A context that notes a request to the host while it is in flight."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.task = _current_task()

    def __enter__(self) -> None:
        _in_flight[self] = None

    def __exit__(self, *_: object) -> None:
        _in_flight.pop(self, None)


def install() -> None:
    """Hooks into Python, to learn of tasks, dying threads and coroutines that never ran."""
    create_task: Any = asyncio.BaseEventLoop.create_task
    warn = vars(warnings)["_warn_unawaited_coroutine"]
    cancel_all = vars(asyncio.runners)["_cancel_all_tasks"]
    report_thread = threading.excepthook

    def create_child(loop: asyncio.AbstractEventLoop, *arguments: Any, **options: Any) -> Any:
        task = create_task(loop, *arguments, **options)
        if is_strict:
            task._parent, task._created_at = _current_task(), next(_clock)
            _tasks[task] = None
            task.add_done_callback(forget_unless_raised)
        return task

    def forget_unless_raised(task: Any) -> None:
        if not task._log_traceback:  # That is set until the task's exception is retrieved.
            del _tasks[task]

    def end_loop(loop: asyncio.AbstractEventLoop) -> None:
        """Notes the tasks that `asyncio.run` is about to cancel as unfinished."""
        _note_unfinished(asyncio.all_tasks(loop).__contains__)
        cancel_all(loop)

    def on_thread_error(ending: Any) -> None:
        if isinstance(ending.exc_value, ToolError):
            frames = traceback.extract_tb(ending.exc_traceback)
            Failure(ending.exc_value, tracebacks.users_frames(frames))
        report_thread(ending)

    def on_unawaited(coroutine: Any) -> None:
        if not note_if_unawaited(coroutine):
            warn(coroutine)

    asyncio.BaseEventLoop.create_task = create_child  # type: ignore[method-assign,assignment]
    vars(warnings).update(_warn_unawaited_coroutine=on_unawaited)
    vars(asyncio.runners).update(_cancel_all_tasks=end_loop)
    threading.excepthook = on_thread_error
    sys.set_coroutine_origin_tracking_depth(1)


def be_strict() -> None:
    """Makes an unchecked failure stop the next write, as in plans but not in ordinary notebooks."""
    global is_strict
    is_strict = True


@contextmanager
def unseen(*, when: bool) -> Iterator[None]:
    """If `when` is true, reading a failed result in this block neither checks it nor raises."""
    global _reads_count
    counted, _reads_count = _reads_count, _reads_count and not when
    try:
        yield
    finally:
        _reads_count = counted


@contextmanager
def raising_unchecked() -> Iterator[None]:
    """Raises at the block's end for the failures that it left unchecked, and forgets them."""
    began = next(_clock)
    try:
        yield
    finally:
        own = [each for each in _unchecked if each.came_back_at > began]
        for each in own:
            del _unchecked[each]
    if unchecked := [each for each in own if each.raised_at == math.inf]:
        raise as_error(unchecked)


def note_if_unawaited(value: Any) -> bool:
    """Notes a call, or a coroutine of the user's own, that has never been started."""
    if not _is_users(value) or inspect.getcoroutinestate(value) != inspect.CORO_CREATED:
        return False
    frame: Any = value.cr_frame
    variables, name = frame.f_locals, value.__name__
    if frame.f_code is sandbox_py.call_tool.__code__:
        name = f"{variables['server']}.{variables['tool']}"
    elif server := frame.f_globals.get("_SERVER"):
        name = f"{server}.{name}"
    message = f"{name} was called without await, so it never ran."
    Failure(ToolError(message, "refused"), _origin(value))
    return True


def failure_in_the_way() -> Failure | None:
    """Returns the unchecked failure that would stop a write by the current task."""
    if not (_unchecked and is_strict):
        return None
    writer = _current_task()
    found = [each for each in list(_unchecked)[-MOST_SEARCHED:] if each.stops(writer)]
    if not all(each.awaits_its_turn for each in found):
        _mark_those_awaiting_their_turn()
    return next((each for each in found if not each.awaits_its_turn), None)


def before_write(name: str) -> None:
    if failure := failure_in_the_way():
        remark = f"Nothing checked that call{failure.place}, so {name} was not sent."
        print(f"Not sent: {name}", file=sys.stderr)  # The code may swallow the error.
        raise failure.to_raise(remark)


def before_end() -> None:
    """Notes the tasks that the code leaves unfinished, and those whose exception it never got."""
    _note_unfinished(lambda _task: True)
    for task in list(_tasks):
        is_unretrieved = task._log_traceback and _is_users(task.get_coro())
        if is_unretrieved and isinstance(raised := task.exception(), Exception):
            message = f"A task that was never awaited raised {type(raised).__name__}: {raised}"
            Failure(ToolError(message), _origin(task.get_coro()))


def take_unchecked() -> list[Failure]:
    """Gives the failures that were neither checked nor raised, and forgets all of them."""
    found = [each for each in list(_unchecked) if each.raised_at == math.inf]
    _unchecked.clear()
    return found


def as_error(unchecked: list[Failure]) -> ToolError:
    """Returns the first failure's error, with its call's traceback and a list of the others."""
    first, *others = unchecked
    error = first.to_raise(listed(others))
    vars(error)[tracebacks.STACK] = first.stack
    return error


def listed(unchecked: list[Failure]) -> str:
    lines = [
        f"Unchecked{each.place}: {' '.join(tracebacks.shorten(str(each.error), 250).split())}\n"
        for each in unchecked[:MOST_LISTED]
    ]
    more = len(unchecked) - len(lines)
    return "".join(lines) + (f"And {more} more.\n" if more else "")


def end_saved_notebook(value: Any) -> Any:
    """Gives the notebook's result as JSON data, or raises for what its cells left unchecked."""
    for each in gc.get_objects():  # A variable may still hold a call.
        note_if_unawaited(each)
    value = passed_on(value)
    before_end()
    if unchecked := take_unchecked():
        raise as_error(unchecked)
    return value


def passed_on(value: Any) -> Any:
    """Counts the failed results in a value as checked, since the code passes it on whole."""
    return as_json(value) if _unchecked else value


def _note_unfinished(is_ending: Callable[[Any], bool]) -> None:
    def is_abandoned(task: Any) -> bool:
        return is_ending(task) and not any(map(_is_being_cancelled, _lineage(task)))

    for call in [each for each in list(_in_flight) if is_abandoned(each.task)]:
        message = f"{call.name} was still running when the code ended, and may have taken effect."
        error = ToolError(f"{message} {AWAIT_OR_CANCEL}", "unknown")
        Failure(error, _origin(_coroutine_of(call.task)))
    for task in filter(is_abandoned, list(_tasks)):
        coroutine = task.get_coro()
        if not note_if_unawaited(coroutine) and _sleeps_before_a_call(coroutine):
            message = f"{coroutine.__name__} had not finished when the code ended."
            Failure(ToolError(f"{message} {AWAIT_OR_CANCEL}", "refused"), _origin(coroutine))


def _mark_those_awaiting_their_turn() -> None:
    """Finds the failed results in queues, and in collections that a loop is going through.

    Code that gathers results, and then checks and acts on them one by one, will get to those.
    """
    reached = [each for each in gc.get_objects() if type(each) in ITERATORS or type(each) is deque]
    # Three steps lead from an iterator to its list, a pair or task, and the result.
    for _ in range(3):
        reached = [each for each in gc.get_referents(*reached) if gc.is_tracked(each)]
        for each in reached:
            if issubclass(type(each), Failed):
                each._failure.awaits_its_turn = True
        reached = [each for each in reached if issubclass(type(each), CONTAINERS)]


def _is_users(value: Any) -> bool:
    """Whether it is a coroutine of the user's code or a call, and not one of a library."""
    if type(value) is not CoroutineType:
        return False
    filename = value.cr_code.co_filename
    return not os.path.isabs(filename) or filename == sandbox_py.__file__


def _sleeps_before_a_call(coroutine: Any) -> bool:
    """Whether it waits in `asyncio.sleep`, in code that names a tool or `fetch`."""
    named = []
    while _is_users(coroutine) and (frame := coroutine.cr_frame):
        named += [frame.f_globals.get(name) for name in frame.f_code.co_names]
        coroutine = coroutine.cr_await
    if getattr(coroutine, "cr_code", None) is not asyncio.sleep.__code__:
        return False
    owners = [each.__name__ for each in named if isinstance(each, ModuleType)]
    owners += [each.__module__ for each in named if isinstance(each, FunctionType)]
    return any("sandbox_py" in str(owner) for owner in owners)


def _current_task() -> Any:
    """Returns the running task, or else the current thread."""
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or threading.current_thread()


def _lineage(task: Any) -> Iterator[Any]:
    while task is not None:
        yield task
        task = getattr(task, "_parent", None)


def _is_running(task: Any) -> bool:
    return task.is_alive() if isinstance(task, threading.Thread) else not task.done()


def _is_being_cancelled(task: Any) -> bool:
    if not isinstance(task, asyncio.Task) or task.done():
        return False
    if hasattr(task, "cancelling"):  # Python 3.11 and later.
        return task.cancelling() > 0
    waiter = task._fut_waiter  # type: ignore[attr-defined]
    return bool(task._must_cancel or (waiter and waiter.cancelled()))  # type: ignore[attr-defined]


def _is_called_from(function: str) -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == function for frame, _ in frames)


def _coroutine_of(task: Any) -> Any:
    return task.get_coro() if isinstance(task, asyncio.Task) else None


def _origin(coroutine: Any) -> list[traceback.FrameSummary]:
    """Returns the frame that created the coroutine."""
    places = getattr(coroutine, "cr_origin", None) or ()
    return tracebacks.users_frames(traceback.FrameSummary(*place) for place in places)


def _call_stack(task: Any) -> list[traceback.FrameSummary]:
    """Returns the user's frames, or the line that created the task if the call is its own task."""
    frames = traceback.walk_stack(sys._getframe())
    stack = traceback.StackSummary.extract(frames, lookup_lines=False)
    return tracebacks.users_frames(reversed(stack)) or _origin(_coroutine_of(task))
