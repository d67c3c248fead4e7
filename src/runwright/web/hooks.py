"""Receives webhooks, at `POST /hooks/ID`. A success means that the event is on disk."""

import contextlib
import logging

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from runwright.errors import LimitExceeded, NotFound, Unavailable
from runwright.web.site import Site

TRY_LATER = {"Retry-After": "60"}

logger = logging.getLogger(__name__)


async def receive(site: Site, request: Request) -> Response:
    from runwright.saved.schedules.webhooks import HookRequest, NotVerified

    triggers, limit = site.app.triggers, site.app.settings.event_limit
    hook = request.path_params["id"]

    async def refuse(status: int, reason: str, headers: dict[str, str] | None = None) -> Response:
        with contextlib.suppress(Unavailable):
            await triggers.note_refusal(hook, f"{reason} (HTTP {status})")
        return _refusal(status, f"The delivery was refused. {reason}", headers)

    try:
        if (body := await _read_body(request, limit)) is None:
            return await refuse(413, f"It is larger than {limit.human_readable()} (--event-limit).")
        headers = {name: ", ".join(request.headers.getlist(name)) for name in request.headers}
        given = HookRequest(headers, dict(request.query_params), body)
        delivery = await triggers.verify(hook, given)
        # Only verified deliveries count, so that no stranger can use up the sender's allowance.
        if too_fast := await site.access.rate.count(f"\0webhook {delivery.schedule_id}"):
            return await refuse(429, *too_fast)
        return JSONResponse(await triggers.receive(delivery))
    except ClientDisconnect:
        return Response(status_code=400)
    except NotFound:
        return _refusal(404, "There is no such webhook.")
    except NotVerified as error:
        return await refuse(401, str(error))
    except LimitExceeded as error:
        return await refuse(429, str(error), TRY_LATER)
    except Unavailable as error:  # Its message may name the database.
        logger.warning("A webhook's delivery wasn't stored. %s", error)
        return _refusal(503, "The event can't be stored now. Send it again.", TRY_LATER)


async def _read_body(request: Request, limit: int) -> bytes | None:
    """Returns None as soon as the body is known to be over the limit."""
    if int(request.headers.get("content-length", 0)) > limit:
        return None
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            return None
    return bytes(body)


def _refusal(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": message}, status, headers)
