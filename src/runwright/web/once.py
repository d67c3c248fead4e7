"""An action happens once, however often it is clicked, resent or reloaded, on whichever server.

A POST names its action with a key: a form's hidden field, or the `Idempotency-Key` header. The
first request with that key and content does the work, and the others get its answer.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import Connection, Row, delete, select, update
from starlette.responses import Response

from runwright.clock import now
from runwright.errors import Conflict, DatabaseDown, RunwrightError
from runwright.store.database import Database, upsert
from runwright.store.notifications import notify
from runwright.store.tables.server import web_actions
from runwright.web.site import KEY_FIELD, Visit

WAIT_SECONDS = 20
NO_OUTCOME = (
    "This was sent before, and has not been answered, so it was not done again. "
    "Reload the page to see whether it happened."
)


async def once(
    visit: Visit, act: Callable[[], Awaitable[Response]], *, frees_disk: bool = False
) -> Response:
    """Run `act` and store its response, or return the stored response of an identical request.

    A refusal changes nothing, so it is not stored. An action that `frees_disk` runs even if the
    database can't record it, since the disk may be full.
    """
    db, digest = visit.app.db, await _digest(visit)
    if digest is None:
        return await act()
    try:
        if earlier := await _claim_or_wait(db, visit.user, digest):
            return earlier
    except DatabaseDown:
        if not frees_disk:
            raise
    try:
        response = await act()
    except DatabaseDown:  # A commit can succeed while its answer is lost.
        raise
    except RunwrightError:
        await _store_response(db, digest, None)
        raise
    await _store_response(db, digest, response if response.status_code < 400 else None)
    return response


async def _digest(visit: Visit) -> str | None:
    """Hash the request's key and content, so that a corrected form counts as a new action.

    Return None if the request has no key.
    """
    request = visit.request
    key = request.headers.get("idempotency-key")
    content: list[object] = []
    if "form" in request.headers.get("content-type", ""):
        # By field, since a browser picks a new boundary each time.
        form = await request.form(max_files=1, max_part_size=visit.app.settings.body_limit)
        key = str(form.get(KEY_FIELD, key or ""))
        for name, value in form.multi_items():
            content += [name, value if isinstance(value, str) else [value.filename, value.size]]
    elif key:
        content.append(hashlib.sha256(await request.body()).hexdigest())
    whole = json.dumps([visit.user, key, request.url.path, request.url.query, content])
    return hashlib.sha256(whole.encode()).hexdigest() if key else None


async def _claim_or_wait(db: Database, user: str, digest: str) -> Response | None:
    """Claim the action and return None, or wait for the response of the request that did."""
    deadline = time.monotonic() + WAIT_SECONDS
    async for _ in db.changes(_topic(digest), every=1):
        earlier = await db.write(_claim, user, digest)
        if earlier is None:
            return None
        if earlier.status:
            return Response(earlier.body, earlier.status, earlier.headers)
        if time.monotonic() > deadline:
            break
    raise Conflict(NO_OUTCOME)


def _claim(connection: Connection, user: str, digest: str) -> Row[Any] | None:
    """Insert the action's row and return None, or return the row that exists already."""
    entry = upsert(connection, web_actions).values(sha256=digest, owner=user, created_at=now())
    while not connection.scalar(entry.on_conflict_do_nothing().returning(web_actions.c.sha256)):
        wanted = select(web_actions).where(web_actions.c.sha256 == digest)
        if earlier := connection.execute(wanted).first():
            return earlier
    return None


async def _store_response(db: Database, digest: str, response: Response | None) -> None:
    """Store the action's response. With None, release the claim so that it can be retried."""

    def store(connection: Connection) -> None:
        this = web_actions.c.sha256 == digest
        if response is None:
            connection.execute(delete(web_actions).where(this))
        else:
            answer = {"headers": dict(response.headers), "body": bytes(response.body)}
            connection.execute(
                update(web_actions).where(this).values(status=response.status_code, **answer)
            )
        notify(connection, _topic(digest))

    with contextlib.suppress(DatabaseDown):  # The work is done, so its answer must go out.
        await db.write(store)


def _topic(digest: str) -> str:
    return f"action:{digest}"
