"""Builds the web page's ASGI app: its routes, security headers and error responses."""

import logging
import sys
from functools import partial
from http import HTTPStatus
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.gzip import DEFAULT_EXCLUDED_CONTENT_TYPES, GZipMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runwright.errors import Conflict, InvalidInput, NotFound, RunwrightError, Unavailable
from runwright.web import hooks
from runwright.web.once import once
from runwright.web.pages import (
    approvals,
    cells,
    files,
    home,
    job_code,
    job_state,
    new_run,
    notebooks,
    outputs,
    runs,
    saved,
    schedules,
    signin,
    tools,
)
from runwright.web.site import DOWNLOAD_TYPE, Forbidden, Handler, Site, Visit
from runwright.web.views.wording import in_job_words, in_page_words

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; frame-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
NOT_COMPRESSED = (*DEFAULT_EXCLUDED_CONTENT_TYPES, DOWNLOAD_TYPE)
STATUSES = {
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    InvalidInput: 400,
    Unavailable: 503,
    RunwrightError: 400,
}
PUBLIC_ROUTES = signin.public_routes | outputs.public_routes
PAGES = (
    *(home, notebooks, cells, outputs, files, new_run, runs, tools, approvals, signin),
    *(job_code, saved, schedules, job_state),  # /saved/_new must come before /saved/{name}.
)
PRIVATE_ROUTES = {address: handler for page in PAGES for address, handler in page.routes.items()}
TAKE_A_BODY = {
    *(cells.add, cells.edit, cells.rename, cells.move, cells.run, cells.run_all, files.upload),
    *(
        notebooks.create,
        notebooks.import_file,
        notebooks.rename,
        cells.set_aside,
        signin.with_token,
    ),
    *(new_run.create, new_run.continue_task, saved.run, saved.dry_run, job_state.set_state),
    *(job_code.test, job_code.review, job_code.save, job_code.repair, job_code.restore),
    *(schedules.add, schedules.edit, schedules.set_secret, job_code.upgrade),
    *(approvals.approve, approvals.deny, approvals.skip, approvals.revoke, approvals.preview),
}
"""Any other handler would ignore a body, so a request with one is refused."""

logger = logging.getLogger(__name__)


def web_page(site: Site) -> ASGIApp:
    routes: list[BaseRoute] = [
        *(_route(site, *entry, is_public=True) for entry in PUBLIC_ROUTES.items()),
        *(_route(site, *entry) for entry in PRIVATE_ROUTES.items()),
        Route(
            "/hooks/{id}", partial(hooks.receive, site), methods=["POST"], max_body_size=sys.maxsize
        ),
        Mount("/static/plotly", StaticFiles(packages=[("plotly", "package_data")])),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
    ]

    async def refuse(request: Request, error: Exception) -> Response:
        return await _error_response(Visit(site, request), error)

    application = Starlette(
        routes=routes,
        middleware=[
            Middleware(GZipMiddleware, compresslevel=1, exclude_content_types=NOT_COMPRESSED)
        ],
        exception_handlers={HTTPException: refuse},
        max_body_size=site.app.settings.body_limit,
    )

    async def with_headers(scope: Scope, receive: Receive, send: Send) -> None:
        caching = "no-cache" if scope["path"].startswith("/static/") else "no-store"

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in (*HEADERS.items(), ("Cache-Control", caching)):
                    headers.setdefault(name, value)
            await send(message)

        await application(scope, receive, send_with_headers)

    return with_headers


def _route(site: Site, address: str, handler: Handler, *, is_public: bool = False) -> Route:
    async def endpoint(request: Request) -> Response:
        visit = Visit(site, request)
        try:
            if not is_public:
                visit = Visit(site, request, await site.access.admit(request))
            if request.method not in ("GET", "HEAD") and handler not in TAKE_A_BODY:
                await visit.refuse_body()
            if is_public or request.method != "POST":
                return await handler(visit)
            act = partial(handler, visit)
            response = await once(visit, act, frees_disk=handler is notebooks.delete)
            # `fetch` would follow a redirect unseen, so the page's script gets a 200 instead.
            if response.status_code == 303 and "runwright-form" in request.headers:
                response.status_code = 200
            return response
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return await _error_response(visit, error)
        finally:
            await request.close()

    method, path = address.split()
    # An upload streams, and has the limits of a notebook's files.
    body_limit = sys.maxsize if handler is files.upload else None
    return Route(path, endpoint, methods=[method], max_body_size=body_limit)


async def _error_response(visit: Visit, error: Exception) -> Response:
    """Turn an error into JSON if the client accepts that, and otherwise into a page."""
    status, message, headers = 500, "Something went wrong. The server's log has more.", None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RunwrightError):
        status = next(code for kind, code in STATUSES.items() if isinstance(error, kind))
        message = in_page_words(in_job_words(str(error)))
        if not visit.user:  # The message may name the database, so strangers don't get it.
            logger.warning("%s", error)
            message = message if status == 400 else "The server's database is down. Try again."
    else:
        logger.error("The web page failed", exc_info=error, extra={"user": visit.user})
    response: Response
    if "application/json" in visit.request.headers.get("accept", ""):
        response = JSONResponse({"error": message}, status)
    elif status == 401:
        response = await signin.form(visit, 401)
    else:
        title = HTTPStatus(status).phrase.capitalize()
        response = await visit.page("error.html", status, code=status, title=title, message=message)
    response.headers.update(headers or {})
    return response
