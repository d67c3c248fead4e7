"""Splits standard input into messages, and holds no more than a limit of any one."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from pydantic_core import from_json

PIECE_BYTES = 1 << 16
LAST_ID = re.compile(rb'("id"\s*:\s*(?:-?\d+|"[^"]*"))(?:\s*,\s*"\w+"\s*:\s*"[^"]*")*\s*}\s*$')

RequestId = int | str | None


def bounded_lines(
    source: BinaryIO, limit: int, refuse: Callable[[RequestId], None]
) -> Iterator[str]:
    """A line of more than `limit` bytes is dropped, and `refuse` is told its request's id."""
    while line := bytearray(source.readline(PIECE_BYTES)):
        while len(line) <= limit and not line.endswith(b"\n"):
            if not (piece := source.readline(PIECE_BYTES)):
                break
            line += piece
        if len(line) <= limit:
            text = line.decode("utf-8-sig", errors="replace")
            line.clear()
            yield text
            continue
        head, tail = bytes(line[:PIECE_BYTES]), bytes(line[-PIECE_BYTES:])
        line.clear()
        # Python's client writes the id before the parameters, and TypeScript's after them.
        if (request_id := _id_in(head)) is not None:
            refuse(request_id)
        while not tail.endswith(b"\n") and (piece := source.readline(PIECE_BYTES)):
            tail = tail[-PIECE_BYTES:] + piece
        if request_id is None:
            last = LAST_ID.search(tail)
            refuse(_id_in(b"{%s}" % last[1]) if last else None)


def _id_in(start: bytes) -> RequestId:
    with contextlib.suppress(ValueError):
        match from_json(start, allow_partial=True):
            case {"id": int() | str() as request_id}:
                return request_id
    return None
