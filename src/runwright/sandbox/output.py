"""Keeps what guest code prints and displays, in bounded memory."""

import asyncio
import fcntl
import os
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from runwright.json_values import text_or_json
from runwright.sandbox.results import Display

PIPE_BYTES = 1 << 18
TAIL_BYTES = 10_000
DISPLAY_OVERHEAD_BYTES = 1024

# The bars and rules that Python draws around the members of an exception group.
GROUP_MARGIN = re.compile(r"^ +(?:\| ?|\+[-+]+(?: \d+ -+)?$)", re.MULTILINE)
PYTHON_FRAME = re.compile(r'^  File ".*\n(?:  .*\n)*', re.MULTILINE)
# Node prints the place, its source, carets if it has them, the message, the stack and its version.
NODE_PLACE = re.compile(r"^\S.*:\d+\n.*\n[ \t^]*\n", re.MULTILINE)
NODE_STACK = re.compile(r"^    at |^\(Use `node ", re.MULTILINE)
NODE_VERSION = re.compile(r"^Node\.js v[\d.]+$", re.MULTILINE)


def clip(text: str, limit: int, hint: str = "") -> str:
    """Shortens text to `limit` characters: its head, a line on what is missing, and its tail."""
    if len(text) <= limit:
        return text

    def gap(missing: int) -> str:
        return f"\n[... {missing:,} characters left out{'; ' if hint else ''}{hint} ...]\n"

    half = max(0, limit - len(gap(len(text)))) // 2
    return text[:half] + gap(len(text) - 2 * half) + text[len(text) - half :]


def shortened(value: Any, limit: int) -> Any:
    """Returns a JSON value as it is if its text fits `limit`, or else that text's head and tail."""
    text = text_or_json(value)
    return value if len(text) <= limit else clip(text, limit)


def cause_of(error: str, limit: int) -> str:
    """Returns the last exception with its message, or the last line if there is no traceback."""
    text, *after_node = NODE_VERSION.split(error)
    if after_node:
        message = NODE_STACK.split(NODE_PLACE.split(text)[-1])[0] + after_node[-1]
    else:
        *frames, raised = PYTHON_FRAME.split(GROUP_MARGIN.sub("", text))
        message = raised if frames else ""
    line = " ".join((message.strip() or error.strip().rpartition("\n")[2]).split())
    # Cut the middle: if that exception was only logged, the real cause comes at the end.
    return clip(line, limit).replace("\n", " ")


class Stream:
    """The head and the tail of a stream of any length."""

    def __init__(self, limit: int, listener: Callable[[bytes], None] | None = None) -> None:
        self._listener = listener
        self._half = limit // 2
        self.clear()

    def clear(self) -> None:
        self.size = 0
        """Bytes written so far, kept or not."""
        self._head = bytearray()
        self._tail: deque[bytes] = deque()
        self._tail_size = 0
        self._counted = (0, 0)

    @property
    def truncated(self) -> bool:
        return self.size > 2 * self._half

    def write(self, data: bytes) -> None:
        if self._listener:
            self._listener(data)
        self.size += len(data)
        room = self._half - len(self._head)
        self._head += data[:room]
        if rest := data[room:]:
            self._tail_size += len(rest)
            if self._tail and len(self._tail[-1]) < 4096:
                rest = self._tail.pop() + rest
            self._tail.append(rest)
            while self._tail_size - len(self._tail[0]) >= self._half:
                self._tail_size -= len(self._tail.popleft())

    def write_line(self, line: str) -> None:
        """Add a message of ours, on a line of its own."""
        last = (self._tail[-1] if self._tail else self._head)[-1:]
        self.write((line if last in (b"", b"\n") else f"\n{line}").encode() + b"\n")

    def text(self) -> str:
        tail = b"".join(self._tail)[-self._half :]
        missing = self.size - len(self._head) - len(tail)
        gap = f"\n[... {missing:,} bytes were not kept ...]\n".encode() if missing else b""
        return b"".join((self._head, gap, tail)).decode(errors="replace")

    def tail(self) -> str:
        return (self._tail[-1] if self._tail else self._head)[-TAIL_BYTES:].decode(errors="replace")

    def position(self) -> int:
        """Returns how many characters have been written, counting only those in the head."""
        byte_count, characters = self._counted
        characters += len(self._head[byte_count:].decode(errors="replace"))
        self._counted = (len(self._head), characters)
        return characters


class Output:
    """One execution's output. It can be read while the code still runs."""

    def __init__(self, limit: int, listener: Callable[[str, bytes], None] | None = None) -> None:
        """`listener` is given each piece of "stdout" and "stderr" as it arrives."""
        self.revision = 0
        """Goes up with every change."""
        self._listener = listener
        self.stdout = Stream(limit, partial(self._on_write, "stdout"))
        self.stderr = Stream(limit, partial(self._on_write, "stderr"))
        self.displays: list[Display] = []
        self.updates: dict[str, Display] = {}
        """The last content of each display id."""
        self.widgets: dict[str, Any] = {}
        self._limit = limit
        self._costs: dict[object, int] = {}
        """The bytes used by each display id or widget. None is the key of displays with no id."""
        self._used = 0
        self._was_full = False
        self._clears_next = False

    @property
    def truncated(self) -> bool:
        return self.stdout.truncated or self.stderr.truncated or self._was_full

    def show(self, display: Display, size: int, *, is_update: bool = False) -> None:
        """Adds a display at the streams' current place, and updates the displays with its id."""
        if not is_update:
            self._before_output()
        self.revision += 1
        size, key = size + DISPLAY_OVERHEAD_BYTES, display.display_id
        places = (
            [at for at, each in enumerate(self.displays) if each.display_id == key] if key else []
        )
        copies = len(places) + (not is_update)
        cost = size * max(copies, 1) if key else self._costs.get(None, 0) + size
        if not self._charge(key, cost):
            return
        if key:
            self.updates[key] = display
        for at in places:
            content = {"data": display.data, "metadata": display.metadata}
            self.displays[at] = self.displays[at].model_copy(update=content)
        if not is_update:
            place = {
                "stdout_offset": self.stdout.position(),
                "stderr_offset": self.stderr.position(),
            }
            self.displays.append(display.model_copy(update=place))

    def set_widget(self, model_id: str, model: dict[str, Any], size: int) -> None:
        if self._charge(("widget", model_id), size + DISPLAY_OVERHEAD_BYTES):
            self.widgets[model_id] = model

    def clear(self, *, wait: bool = False) -> None:
        """Clears the output. With `wait`, that is put off until there is new output."""
        self._clears_next = wait
        if not wait:
            self.revision += 1
            self.stdout.clear()
            self.stderr.clear()
            self.displays, self._was_full = [], False
            self._charge(None, 0)

    def _charge(self, key: object, cost: int) -> bool:
        """Sets the bytes that `key` uses, or returns False if they don't fit.

        The first always do.
        """
        used = self._used - self._costs.get(key, 0) + cost
        if used > max(self._limit, self._used) and self._used:
            self._was_full = True
            return False
        self._used, self._costs[key] = used, cost
        return True

    def _before_output(self) -> None:
        if self._clears_next:
            self.clear()

    def _on_write(self, stream: str, data: bytes) -> None:
        self._before_output()
        self.revision += 1
        if self._listener:
            self._listener(stream, data)


class Pipe:
    """The host's end of a guest's stdout or stderr. Output waits in it while nobody listens."""

    def __init__(self) -> None:
        self._fd, self.guest_end = os.pipe()
        os.set_blocking(self._fd, False)
        if sys.platform == "linux":
            with suppress(OSError):  # The user's allowance of pipe memory may be used up.
                fcntl.fcntl(self._fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        self._loop = asyncio.get_running_loop()
        self._sink: Callable[[bytes], None] | None = None

    def listen(self, sink: Callable[[bytes], None]) -> None:
        self._sink = sink
        self._loop.add_reader(self._fd, self.drain)

    def drain(self) -> None:
        """Pass on all that was written so far: one read takes a full pipe."""
        if self._sink is None:
            return
        try:
            data = os.read(self._fd, PIPE_BYTES)
        except BlockingIOError:
            return
        if data:
            self._sink(data)
        else:
            self._loop.remove_reader(self._fd)

    def pause(self) -> None:
        if self._sink is not None:
            self.drain()
            self._sink = None
            self._loop.remove_reader(self._fd)

    def close(self) -> None:
        self.pause()
        os.close(self._fd)
