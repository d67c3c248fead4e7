"""Reads a reply's Content-Encoding, and searches a compressed body for secrets."""

import asyncio
import contextlib
import re
import zlib
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import replace

from runwright.errors import Unavailable
from runwright.secret_filter import SecretFilter
from runwright.transport.bodies import PIECE_BYTES, BodyLimits, chained
from runwright.transport.messages import PARTIAL, SMALL_BODY, Headers, Response, header, tokens

GZIP = (b"gzip", b"x-gzip")
READABLE = (*GZIP, b"deflate")
UNREADABLE = b"br zstd dcb dcz compress x-compress bzip2 x-bzip2 xz lzma lz4 snappy".split()
MOST_CODINGS = 5
MOST_HELD_BYTES = 16 * SMALL_BODY
GZIP_START = b"\x1f\x8b"
ZLIB_START = b"\x78"
ONLY_GZIP = 16 + zlib.MAX_WBITS
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class EndsEarly(Unavailable):
    """Compressed data stopped before its end."""


def compressions(headers: Headers) -> list[bytes]:
    """Returns the compressions of a body, in the order in which they were applied.

    Hosts also put `UTF-8` or `aws-chunked` in Content-Encoding. Clients ignore such values.
    """
    named = tokens(headers, b"content-encoding")
    return [each for each in named if each in READABLE or each in UNREADABLE]


def is_part(status: int, headers: Headers) -> bool:
    """Whether a reply holds less than the whole body."""
    if status != PARTIAL:
        return False
    span = re.fullmatch(rb"bytes 0-(\d{1,20})/(\d{1,20})", header(headers, b"content-range") or b"")
    return not span or int(span[1]) + 1 != int(span[2])


async def decompressed(pieces: AsyncIterator[bytes], *codings: bytes) -> AsyncIterator[bytes]:
    """Decompresses a body into pieces of a bounded size, however far the data expands."""
    if unreadable := [each.decode() for each in codings if each not in READABLE]:
        raise Unavailable(f"It is compressed with {unreadable[0]}; only gzip and deflate are read.")
    if len(codings) > MOST_CODINGS:
        raise Unavailable(f"It is compressed more than {MOST_CODINGS} times over.")
    for coding in reversed(codings):
        pieces = _inflated(pieces, coding)
    async for piece in pieces:
        yield piece


async def as_stored(
    response: Response, redactor: SecretFilter, limits: BodyLimits
) -> AsyncIterator[bytes]:
    """Passes a compressed body on byte for byte, if it holds no secret."""
    first, codings = await anext(response.pieces, b""), compressions(response.headers)
    pieces = chained(first, response.pieces)
    span = header(response.headers, b"content-range") or b""
    is_later_part = response.status == PARTIAL and not span.startswith(b"bytes 0-")
    is_mislabelled = codings[-1] in GZIP and first[:1] not in (GZIP_START[:1], ZLIB_START)
    if not (is_later_part or is_mislabelled):  # Neither can be decompressed.
        pieces = _searched(replace(response, pieces=pieces), codings, redactor, limits)
    async for piece in pieces:
        yield piece


async def _searched(
    response: Response, codings: list[bytes], redactor: SecretFilter, limits: BodyLimits
) -> AsyncIterator[bytes]:
    """Yields each compressed piece once the text in it has been searched.

    The first MiB is held back, so that a short body with a secret can be redacted and compressed
    again. A longer one is broken off before the secret.
    """
    held: deque[tuple[bytes, int]] = deque()
    size, given, text_size, recent = 0, 0, 0, b""

    async def holding() -> AsyncIterator[bytes]:
        """Holds each piece, with the size of the text before it."""
        nonlocal size
        async for piece in limits.enforce(response.pieces):
            held.append((piece, text_size))
            if (size := size + len(piece)) - given > MOST_HELD_BYTES:
                raise Unavailable("Its compressed data has too much padding.")
            yield piece

    may_end_early = (EndsEarly,) if is_part(response.status, response.headers) else ()
    with contextlib.suppress(*may_end_early):
        async for text in limits.enforce(decompressed(holding(), *codings)):
            if redactor.finds(recent := recent[-redactor.longest :] + text):
                break
            text_size += len(text)
            while (
                size > SMALL_BODY and len(held) > 1 and held[1][1] + redactor.longest <= text_size
            ):
                given += len(held[0][0])
                yield held.popleft()[0]
    rest = chained(b"".join(piece for piece, _ in held), response.pieces)
    if redactor.finds(recent):
        if given or response.status == PARTIAL or (response.length or 0) > SMALL_BODY:
            raise Unavailable("Its compressed data holds a secret.")
        rest = redactor.stream(limits.enforce(decompressed(rest, *codings)), keep_length=False)
        for coding in codings:
            rest = _deflated(rest, coding)
    async for piece in rest:
        yield piece


async def _inflated(pieces: AsyncIterator[bytes], coding: bytes) -> AsyncIterator[bytes]:
    """Undoes one compression. It reads every member of a gzip file, and ignores final padding."""
    stream, data = None, b""
    try:
        async for more in pieces:
            data, is_full = data + more, False
            while data or is_full:
                if stream and stream.eof and not data.startswith(GZIP_START):
                    data = data[: len(GZIP_START)]  # It is padding, unless it is still too short.
                    break
                if stream is None or stream.eof:
                    is_raw = not stream and coding == b"deflate" and data[0] & 0x0F != zlib.DEFLATED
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
        raise EndsEarly("Its compressed data ends early.")


async def _deflated(pieces: AsyncIterator[bytes], coding: bytes) -> AsyncIterator[bytes]:
    bits = ONLY_GZIP if coding in GZIP else zlib.MAX_WBITS
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=bits)
    async for piece in pieces:
        yield stream.compress(piece) + stream.flush(zlib.Z_SYNC_FLUSH)
    yield stream.flush()
