"""Keeps a client's retry from repeating a write.

A write is open until a client has been given its reply. An identical write from the same
execution is then a retry. It isn't sent: it waits for the open write, and gets its result.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from urllib.parse import urljoin

from runwright.transport.messages import Client, FinishedReply, Request, RequestFailed, header
from runwright.work import WorkContext, current_scopes, innermost

HANG_UP_SECONDS = 0.2
"""How long it may take to learn that a client has given up."""
RETRY_SECONDS = 10
"""How long an approval stays open for a retry, after its client has given up."""
MOST_KEPT_BYTES = 32 * 1024 * 1024
MOST_REDIRECTS = 32
NOT_REPEATED = (
    "An identical request is taken for a retry, and isn't sent. To send it anew, add a header "
    "that differs, such as Idempotency-Key."
)


@dataclass(eq=False)
class Write:
    """An open write, and its result once it has ended."""

    key: bytes
    client: Client | None
    """The latest client that asked for the write. None once no client is waiting."""
    ended: asyncio.Future[None]
    has_gone_out: bool = False
    result: FinishedReply | RequestFailed | None = None
    """The result that a retry gets. If it is None after the end, a retry may be sent."""

    @property
    def is_unclaimed(self) -> bool:
        return self.client is None or self.client.gone.done()


class OpenWrites:
    """The open writes of one cell, script or plan."""

    def __init__(self) -> None:
        self._writes: dict[bytes, list[Write]] = {}
        self._redirects: dict[str, Write] = {}
        """Writes that were answered with a redirect, by the URL that their client reads next."""

    async def once(
        self,
        request: Request,
        fingerprint: str,
        client: Client,
        send: Callable[[Write], Awaitable[FinishedReply]],
    ) -> FinishedReply:
        """Sends a write, unless it is a retry."""
        key = f"{type(client).__name__} {fingerprint}".encode()
        if self._writes.get(key) and not self._unclaimed(key):
            await asyncio.sleep(HANG_UP_SECONDS)
        while earlier := self._unclaimed(key):
            if received := await self._take_over(earlier, request, client):
                return received
        write = Write(key, client, asyncio.Future())
        self._writes.setdefault(key, []).append(write)
        return await self._send(write, request, client, send)

    async def read(
        self, request: Request, client: Client, reply: Awaitable[FinishedReply]
    ) -> FinishedReply:
        """Awaits a read's reply, and keeps track of reads that follow a write's redirect.

        If such a read fails, its client retries from the write, so the write is open again
        meanwhile.
        """
        if not self._redirects or not (write := self._redirects.pop(request.url, None)):
            return await reply
        write.client = client
        self._writes.setdefault(write.key, []).append(write)
        try:
            received = await reply
            is_retried = received.status >= 500 or received.status in (408, 429)
            if not (is_retried or client.gone.done()):
                self._close(write)
                self._expect_redirect(write, request, received)
            return received
        finally:
            if write.client is client:
                write.client = None

    def _unclaimed(self, key: bytes) -> Write | None:
        return next((each for each in self._writes.get(key, ()) if each.is_unclaimed), None)

    async def _send(
        self,
        write: Write,
        request: Request,
        client: Client,
        send: Callable[[Write], Awaitable[FinishedReply]],
    ) -> FinishedReply:
        work = WorkContext()
        watcher = asyncio.create_task(_withdraw_when_abandoned(write, work))
        try:
            with work.entered():
                write.result = received = await send(write)
        except RequestFailed as error:
            # The person must not be asked again about a write that they denied.
            is_denied = error.code == "denied" and not (watcher.done() and watcher.result())
            if error.may_have_acted or is_denied:
                write.result = RequestFailed(str(error), error.outcome, error.code)
            raise
        except BaseException:
            if write.has_gone_out:
                message = f"Outcome unknown: {request.origin.authority} gave no answer in time."
                write.result = RequestFailed(message, "unknown", "no_answer")
            raise
        finally:
            watcher.cancel()
            self._end(write, request, client)
        return received

    def _end(self, write: Write, request: Request, first_client: Client) -> None:
        """Closes a write that has ended, unless a retry may still need its result."""
        write.ended.set_result(None)
        if write.result is None:
            self._close(write)
        elif isinstance(write.result, RequestFailed):
            write.client = None
        elif write.is_unclaimed:
            write.client = None
            self._limit_kept_replies()
        elif write.client is first_client:
            self._close(write)
            self._expect_redirect(write, request, write.result)

    async def _take_over(
        self, write: Write, request: Request, client: Client
    ) -> FinishedReply | None:
        """Returns an earlier write's reply to its retry, or None if the retry may be sent."""
        if request.is_streamed and (write.has_gone_out or not write.ended.done()):
            message = f"An upload to {request.url} with the same start may have taken effect."
            raise RequestFailed(f"{message} {NOT_REPEATED}", "unknown", "no_answer")
        if not write.ended.done():
            write.client = client
            await asyncio.wait([write.ended, client.gone], return_when=asyncio.FIRST_COMPLETED)
        if client.gone.done():
            raise RequestFailed("The client has given up.", "refused", "unavailable")
        if isinstance(result := write.result, RequestFailed):
            raise RequestFailed(f"{result} {NOT_REPEATED}", result.outcome, result.code)
        if result is None:
            return None
        if result.body is None and not client.has_reply:
            write.client = None
            raise RequestFailed(
                f"{request.origin.authority} answered with HTTP {result.status}, but its reply is "
                f"lost: it was too large to keep. {NOT_REPEATED}",
                "ok" if result.status < 400 else "failed",
                "unavailable",
            )
        self._close(write)
        self._expect_redirect(write, request, result)
        return replace(result, is_for_retry=True)

    def _close(self, write: Write) -> None:
        write.client = None
        self._writes[write.key].remove(write)
        if not self._writes[write.key]:
            del self._writes[write.key]

    def _expect_redirect(self, write: Write, request: Request, received: FinishedReply) -> None:
        if received.status in (301, 302, 303) and (to := header(received.headers, b"location")):
            with contextlib.suppress(ValueError):
                url = urljoin(request.url, to.decode("latin-1")).partition("#")[0]
                self._redirects[url] = write
            if len(self._redirects) > MOST_REDIRECTS:
                del self._redirects[next(iter(self._redirects))]

    def _limit_kept_replies(self) -> None:
        """Drops the bodies of the oldest unclaimed replies, once all pass the size limit."""
        room = MOST_KEPT_BYTES
        for write in (each for alike in reversed(self._writes.values()) for each in alike):
            if write.client is None and isinstance(write.result, FinishedReply):
                room -= len(write.result.body or b"")
                write.result = write.result if room >= 0 else replace(write.result, body=None)


async def _withdraw_when_abandoned(write: Write, work: WorkContext) -> bool:
    """Ends the wait for approval, if the client gives up and no retry takes its place.

    Returns whether it has done so.
    """
    if innermost(current_scopes(), "run"):
        return False  # A run's approval outlasts its wait, so a late retry would ask again.
    while client := write.client:
        await asyncio.wait([client.gone])
        await asyncio.sleep(RETRY_SECONDS)
        if write.client is client:
            work.end()
            return True
    return False
