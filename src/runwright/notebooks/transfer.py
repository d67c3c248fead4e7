"""Moves files into and out of a notebook's working folder, in pieces, from any process."""

import contextlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable

from runwright.errors import Conflict, RunwrightError
from runwright.notebooks.execution.requests import FileRequest, KernelReply
from runwright.notebooks.model import FileChunk, FileListing

PIECE_BYTES = 2 * 2**20


class NotebookFiles:
    """The files of one notebook. `send` delivers a request to the notebook's kernel owner."""

    def __init__(self, send: Callable[[FileRequest], Awaitable[KernelReply]]) -> None:
        self._send = send

    async def list(self, path: str = "") -> FileListing:
        listing = (await self._send(FileRequest(action="list", path=path))).listing
        assert listing is not None
        return listing

    async def read(self, path: str, offset: int = 0, length: int = PIECE_BYTES) -> FileChunk:
        request = FileRequest(action="read", path=path, offset=offset, length=length)
        chunk = (await self._send(request)).chunk
        assert chunk is not None
        return chunk

    async def stream(self, path: str, first: FileChunk) -> AsyncIterator[bytes]:
        """Yield the whole file. `first` is from `read(path)`, which tells the caller the size."""
        yield first.data
        offset = len(first.data)
        while offset < first.size:
            chunk = await self.read(path, offset)
            if chunk.version != first.version:
                raise Conflict(f"{path[:200]!r} changed while it was read. Fetch it again.")
            yield chunk.data
            offset += len(chunk.data)

    async def write(self, path: str, data: bytes | AsyncIterable[bytes], size: int = 0) -> int:
        """Replace a file once all its data has arrived. With `size`, a limit refuses it early."""
        request = FileRequest(action="write", path=path, upload=secrets.token_hex(8), length=size)
        written, held = 0, bytearray()

        async def send(action: str, piece: bytes | bytearray = b"") -> None:
            nonlocal written
            fields = {"action": action, "offset": written, "data": bytes(piece)}
            await self._send(request.model_copy(update=fields))
            written += len(piece)

        try:
            async for piece in _pieces(data) if isinstance(data, bytes) else data:
                held += piece
                if len(held) >= PIECE_BYTES:
                    await send("write", held)
                    held.clear()
            await send("finish", held)
        except BaseException:
            with contextlib.suppress(RunwrightError):
                await send("abort")
            raise
        return written

    async def delete(self, path: str) -> None:
        await self._send(FileRequest(action="delete", path=path))


async def _pieces(data: bytes) -> AsyncIterator[bytes]:
    for start in range(0, len(data), PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]
