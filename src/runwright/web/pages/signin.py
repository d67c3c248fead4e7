"""Signing in, with a one-time link, a token or the OpenID Connect provider, and out."""

import logging
import re
from urllib.parse import quote, unquote, urlencode

from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from runwright.web.access import CHALLENGE, CROSS_SITE, Session, is_from_page
from runwright.web.oidc.records import PendingSignIn, ProviderDown, SignInRefused
from runwright.web.site import Routes, Visit, see_other

OWN_PAGE = re.compile(r"/(?!/|sign)[\w/%.~-]*(\?[\w%&=+.~*:,/-]*)?", re.ASCII)
PENDING_SECONDS = 900
LONGEST_TARGET = 1200
"""A longer address might not fit in a cookie."""
PROVIDER_FAILED = "The sign-in provider gave no usable answer. Try again, or ask the operator."

logger = logging.getLogger(__name__)


class Credentials(BaseModel):
    token: str = ""
    next: str = "/"


async def form(visit: Visit, status: int, problem: str = "", target: str = "") -> Response:
    target = _own_page(target or _page_of(visit.request))
    provider, start = visit.site.access.provider, None
    if provider and visit.app.settings.oidc_client_id:
        # The browser will return to the public address, so its cookie must be set there.
        start = f"{provider.site}/signin/start?{urlencode({'next': target})}"
    response = await visit.page("signin.html", status, problem=problem, target=target, start=start)
    if status == 401:
        response.headers.update(CHALLENGE)
    return response


async def with_link(visit: Visit) -> Response:
    access, link = visit.site.access, visit.request.query_params.get("link")
    response = see_other("/")
    if link and (session := await access.by_link(link)):
        await access.sign_in(visit.request, response, session)
    elif await access.by_cookie(visit.request) is None:
        problem = "This link has been used, or is too old." if link else ""
        return await form(visit, 401 if link else 200, problem)
    return response


async def with_token(visit: Visit) -> Response:
    if is_from_page(visit.request) is False:
        raise HTTPException(403, CROSS_SITE)
    given = await visit.form(Credentials)
    session = await visit.site.access.by_token(given.token)
    if session is None:
        return await form(visit, 401, "This token is unknown or revoked.", given.next)
    response = see_other(_own_page(given.next))
    await visit.site.access.sign_in(visit.request, response, session)
    return response


async def to_provider(visit: Visit) -> Response:
    provider = visit.site.access.provider
    if provider is None or not visit.app.settings.oidc_client_id:
        raise HTTPException(404)
    target = _own_page(visit.request.query_params.get("next", "/"))
    try:
        url, pending = await provider.start(target if len(target) <= LONGEST_TARGET else "/")
    except ProviderDown:
        return await form(visit, 503, PROVIDER_FAILED, target)
    response = see_other(url)
    # Each tab has a cookie of its own. Until the sign-in is done, the server stores nothing.
    response.set_cookie(
        _pending_cookie(pending.state),
        quote(pending.model_dump_json(), safe=""),
        max_age=PENDING_SECONDS,
        path="/signin",
        httponly=True,
        secure=provider.site.startswith("https:"),
    )
    return response


async def from_provider(visit: Visit) -> Response:
    access, request = visit.site.access, visit.request
    if access.provider is None or not visit.app.settings.oidc_client_id:
        raise HTTPException(404)
    cookie = _pending_cookie(request.query_params.get("state", ""))
    try:
        pending = PendingSignIn.model_validate_json(unquote(request.cookies.get(cookie, "")))
    except ValidationError:
        return await form(visit, 400, "This sign-in is too old, or began in another browser.")
    try:
        identity = await access.provider.finish(pending, request.query_params)
    except SignInRefused as error:
        response = await form(visit, 403, str(error), pending.target)
    except ProviderDown as error:
        logger.warning("A sign-in failed. %s", error)
        response = await form(visit, 503, PROVIDER_FAILED, pending.target)
    else:
        response = see_other(_own_page(pending.target))
        await access.sign_in(request, response, Session(identity.user, identity=identity))
    response.delete_cookie(cookie, "/signin", httponly=True)
    return response


async def sign_out(visit: Visit) -> Response:
    response = see_other("/signin")
    await visit.site.access.sign_out(visit.request, response)
    return response


def _pending_cookie(state: str) -> str:
    return f"runwright_signin_{quote(state, safe='')}"


def _page_of(request: Request) -> str:
    """Return the page to go back to: the one requested, or the one that sent the form."""
    path, query = quote(request.scope["path"]), request.scope["query_string"].decode("latin-1")
    if request.method != "GET":
        path, _, query = request.headers.get("referer", "").split("/", 3)[-1].partition("?")
        path = f"/{path}"
    return f"{path}?{query}" if query else path


def _own_page(path: str) -> str:
    """Return the path if it is a page of this site, and otherwise the home page's."""
    return path if OWN_PAGE.fullmatch(path) else "/"


public_routes: Routes = {
    "GET /signin": with_link,
    "POST /signin": with_token,
    "GET /signin/start": to_provider,
    "GET /signin/callback": from_provider,
}
routes: Routes = {"POST /signout": sign_out}
