"""Limits and hashes bodies, and keeps large uploads on disk."""

import asyncio
import contextlib
import hashlib
import re
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import ByteSize

from runwright.errors import LimitExceeded, Unavailable
from runwright.transport.messages import Headers, Upload, header

PIECE_BYTES = 256 * 1024
BOUNDARY = re.compile(rb'multipart/.*?;\s*boundary=(?:"([^"]+)"|([^\s;"]+))', re.IGNORECASE)


@dataclass(frozen=True)
class BodyLimits:
    """The size and the time that one body may take, in either direction."""

    size: ByteSize
    seconds: float

    def check_size(self, size: int | None) -> None:
        if size and size > self.size:
            limit = self.size.human_readable()
            raise LimitExceeded(f"A body may have at most {limit} (--http-size-limit).")

    async def enforce(self, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Passes a body on, and raises once it is over a limit."""
        size, deadline = 0, time.monotonic() + self.seconds
        async for piece in pieces:
            self.check_size(size := size + len(piece))
            if time.monotonic() > deadline:
                raise LimitExceeded(
                    f"A body may take at most {self.seconds:g} s (--max-cell-timeout)."
                )
            yield piece


async def chained(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for piece in rest:
        yield piece


def boundary_of(headers: Headers) -> bytes | None:
    """Returns the boundary of a multipart body, or None for any other body."""
    found = BOUNDARY.match(header(headers, b"content-type") or b"")
    return found[1] or found[2] if found else None


class BodyDigest:
    """Hashes a body part by part, so that its multipart boundary makes no difference."""

    def __init__(self, boundary: bytes | None) -> None:
        self._delimiter = b"\r\n--" + (boundary or b"")
        self._parts, self._part = hashlib.sha256(), hashlib.sha256()
        self._held = b"\r\n"

    def update(self, piece: bytes) -> None:
        *ended, rest = (self._held + piece).split(self._delimiter)
        for part in ended:
            self._part.update(part)
            self._parts.update(self._part.digest())
            self._part = hashlib.sha256()
        self._part.update(rest[: -len(self._delimiter)])
        self._held = rest[-len(self._delimiter) :]

    def hexdigest(self) -> str:
        return hashlib.sha256(self._parts.digest() + self._part.digest() + self._held).hexdigest()


class Spool:
    """Keeps one user's large uploads on disk. Together they must fit the size limit."""

    def __init__(self, folder: Path, limits: BodyLimits) -> None:
        self._folder = folder
        self._limits = limits
        self._size = 0

    @contextlib.asynccontextmanager
    async def holding(self, upload: Upload, boundary: bytes | None) -> AsyncIterator[Upload]:
        """Reads an upload into a temporary file, and yields it with its size and digests."""
        size, digest = 0, hashlib.sha256()
        parts = BodyDigest(boundary) if boundary else None

        def write(piece: bytes) -> None:
            digest.update(piece)
            if parts:
                parts.update(piece)
            file.write(piece)

        async def pieces() -> AsyncIterator[bytes]:
            while piece := await asyncio.to_thread(file.read, PIECE_BYTES):
                yield piece

        with contextlib.ExitStack() as stack:
            try:
                try:
                    file = stack.enter_context(tempfile.TemporaryFile(dir=self._folder))
                    async for piece in upload.pieces:
                        size += len(piece)
                        self._size += len(piece)
                        self._limits.check_size(self._size)
                        await asyncio.to_thread(write, piece)
                    file.seek(0)
                except OSError as error:
                    raise Unavailable(
                        f"The upload can't be kept on disk: {error.strerror}. "
                        "Free some room in the home."
                    ) from None
                digests = (digest.hexdigest(), parts.hexdigest() if parts else None)
                yield Upload(size, pieces(), upload.start, *digests)
            finally:
                self._size -= size
