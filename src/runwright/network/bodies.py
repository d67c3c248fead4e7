"""What is done to a body on its way: limiting, hashing, and keeping it on disk."""

import asyncio
import contextlib
import hashlib
import re
import tempfile
import time
from collections.abc import AsyncIterator

from runwright.errors import LimitExceeded, Unavailable
from runwright.network.messages import Headers, Upload, header
from runwright.settings import Settings

PIECE_BYTES = 256 * 1024
BOUNDARY = re.compile(rb'multipart/.*?;\s*boundary=(?:"([^"]+)"|([^\s;"]+))', re.IGNORECASE)


def check_size(settings: Settings, size: int | None) -> None:
    if size and size > settings.http_size_limit:
        limit = settings.http_size_limit.human_readable()
        raise LimitExceeded(f"A body may have at most {limit} (--http-size-limit).")


async def limited(settings: Settings, pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    size, deadline = 0, time.monotonic() + settings.max_cell_timeout
    async for piece in pieces:
        check_size(settings, size := size + len(piece))
        if time.monotonic() > deadline:
            raise LimitExceeded(
                f"A body may take at most {settings.max_cell_timeout:g} s (--max-cell-timeout)."
            )
        yield piece


async def chained(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for piece in rest:
        yield piece


def boundary_of(headers: Headers) -> bytes | None:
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
    """One user's uploads that must be known whole before they go out. They share the size limit."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._size = 0

    @contextlib.asynccontextmanager
    async def holding(self, upload: Upload, boundary: bytes | None) -> AsyncIterator[Upload]:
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
                    file = stack.enter_context(tempfile.TemporaryFile(dir=self._settings.home))
                    async for piece in upload.pieces:
                        size += len(piece)
                        self._size += len(piece)
                        check_size(self._settings, self._size)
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
