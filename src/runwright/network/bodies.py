"""What is done to a body on its way: limiting, decompressing, and keeping it on disk."""

import asyncio
import contextlib
import hashlib
import tempfile
import time
import zlib
from collections.abc import AsyncIterator
from dataclasses import replace

from runwright.errors import LimitExceeded, Unavailable
from runwright.network.messages import Upload
from runwright.settings import Settings

PIECE_BYTES = 256 * 1024
GZIP = (b"gzip", b"x-gzip")
ONLY_GZIP = 16 + zlib.MAX_WBITS
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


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


async def decompressed(pieces: AsyncIterator[bytes], encoding: bytes) -> AsyncIterator[bytes]:
    """In pieces of a bounded size, however far the data expands."""
    if encoding not in (*GZIP, b"deflate"):
        raise Unavailable("Its Content-Encoding is neither gzip nor deflate, so it can't be read.")
    stream = None
    try:
        async for data in pieces:
            is_full = False
            while data or is_full:
                if stream is None or stream.eof:  # gzip may have several members.
                    is_raw = encoding == b"deflate" and data[0] & 0x0F != zlib.DEFLATED
                    stream = zlib.decompressobj(-zlib.MAX_WBITS if is_raw else GZIP_OR_ZLIB)
                piece = stream.decompress(data, PIECE_BYTES)
                data = stream.unused_data if stream.eof else stream.unconsumed_tail
                is_full = len(piece) == PIECE_BYTES and not stream.eof
                if piece:
                    yield piece
                if data or is_full:
                    await asyncio.sleep(0)
    except zlib.error:
        raise Unavailable("Its compressed data is damaged.") from None
    if stream and not stream.eof:
        raise Unavailable("Its compressed data ends early.")


async def gzipped(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=ONLY_GZIP)
    async for piece in pieces:
        yield stream.compress(piece) + stream.flush(zlib.Z_SYNC_FLUSH)
    yield stream.flush()


class Spool:
    """One user's uploads that must be known whole before they go out. They share the size limit."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._size = 0

    @contextlib.asynccontextmanager
    async def holding(self, upload: Upload) -> AsyncIterator[Upload]:
        size, digest = 0, hashlib.sha256()

        def write(piece: bytes) -> None:
            digest.update(piece)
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
                yield replace(upload, length=size, pieces=pieces(), sha256=digest.hexdigest())
            finally:
                self._size -= size
