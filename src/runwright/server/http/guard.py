"""Checks every HTTP request, so that another site's page can't use a browser against us."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from runwright.settings.hosts import GUEST_HEADER
from runwright.settings.server import ServerSettings

LOOPBACK_NAMES = {"localhost", "127.0.0.1", "::1"}
SERVER_ERROR = -32000
UPLOAD_PATH = re.compile(r"/notebooks/[^/]+/files/")
"""The route for uploads, which streams its body and has limits of its own."""


def http_refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    """Make an HTTP error whose body is a JSON-RPC error, since MCP clients show its message."""
    error = {"code": SERVER_ERROR, "message": message}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status, headers)


def guarded(application: ASGIApp, settings: ServerSettings) -> ASGIApp:
    """Wrap an application in checks of `Host`, `Origin` and the declared size of the body."""
    given = [*settings.allowed_hosts, settings.public_url or ""]
    public_names = {_host_name(host) for host in given} - LOOPBACK_NAMES - {None}
    names = {*public_names, *LOOPBACK_NAMES, settings.host.lower()}
    origins = [origin.lower().rstrip("/") for origin in settings.allowed_origins]
    if origins:
        application = CORSMiddleware(application, origins, ["*"], ["*"], expose_headers=["*"])

    def is_trusted(origin: str, host: str) -> bool:
        is_own_page = origin in (f"http://{host}", f"https://{host}")
        is_behind_proxy = origin.removeprefix("https://") in public_names
        return is_own_page or is_behind_proxy or origin in origins

    def refusal_for(scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if GUEST_HEADER in headers:
            return http_refusal(403, "This is runwright's own server, which code can never reach.")
        # Load balancers probe under any name, and the answer holds no secret.
        if scope["path"] == "/healthz":
            return None
        # A webhook may come through any tunnel. It is verified, and has a limit of its own.
        if scope["path"].startswith("/hooks/"):
            return None
        host = headers.get("host", "").lower()
        # DNS rebinding needs a name, so the IP address that the request came in on is safe.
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
        refused = refusal_for(scope)
        await (refused or application)(scope, receive, send)

    return guard


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(host if "://" in host else f"//{host}").hostname
    except ValueError:
        return None
