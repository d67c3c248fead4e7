"""Checks on every HTTP request, which keep other sites' pages from using a browser against us."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from runwright.settings import Settings
from runwright.settings.hosts import GUEST_HEADER

LOOPBACK_NAMES = {"localhost", "127.0.0.1", "::1"}
SERVER_ERROR = -32000
UPLOAD_PATH = re.compile(r"/notebooks/[^/]+/files/")
"""That route streams its body, under limits of its own."""


def http_refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """As a JSON-RPC error, whose message MCP clients show."""
    error = {"code": SERVER_ERROR, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status, headers)


def guarded(application: ASGIApp, settings: Settings) -> ASGIApp:
    """Checks `Host`, `Origin` and the declared size of the body."""
    public_names = {_host_name(host) for host in settings.allowed_hosts} - LOOPBACK_NAMES - {None}
    names = {*public_names, *LOOPBACK_NAMES, settings.host.lower()}
    origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]
    if origins:
        application = CORSMiddleware(application, origins, ["*"], ["*"], expose_headers=["*"])

    def is_trusted(origin: str, host: str) -> bool:
        is_own_page = origin in (f"http://{host}", f"https://{host}")
        is_behind_proxy = origin.removeprefix("https://") in public_names
        return is_own_page or is_behind_proxy or origin in origins

    def objection(scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if GUEST_HEADER in headers:
            return http_refusal(403, "This is runwright's own server, which code can never reach.")
        if scope["path"] == "/healthz":  # Load balancers probe under any name. It tells nothing.
            return None
        host = headers.get("host", "").lower()
        # Rebinding needs a name, so the address that the request came in on is safe.
        if _host_name(host) not in {*names, scope["server"][0]}:
            return http_refusal(421, "Unknown Host. The operator can add it to --allowed-hosts.")
        if not all(is_trusted(origin.lower(), host) for origin in headers.getlist("origin")):
            return http_refusal(
                403, "Foreign Origin. The operator can add it to --allowed-origins."
            )
        is_upload = scope.get("method") == "PUT" and UPLOAD_PATH.match(scope["path"])
        if not is_upload and int(headers.get("content-length", 0)) > settings.body_limit:
            limit = settings.body_limit.human_readable()
            return http_refusal(413, f"The request is larger than {limit} (--body-limit).")
        return None

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        refused = objection(scope)
        await (refused or application)(scope, receive, send)

    return guard


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(host if "://" in host else f"//{host}").hostname
    except ValueError:
        return None
