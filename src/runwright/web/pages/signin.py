"""Signing in, with a one-time link or a token, and out."""

import re
from urllib.parse import quote

from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from runwright.web.access import CHALLENGE, CROSS_SITE, is_from_page
from runwright.web.site import Routes, Visit, see_other

OWN_PAGE = re.compile(r"/(?!/|sign)[\w/%.~-]*(\?[\w%&=+.~*:,/-]*)?", re.ASCII)


class Credentials(BaseModel):
    token: str = ""
    next: str = "/"


async def form(visit: Visit, status: int, problem: str = "", target: str = "") -> Response:
    target = _own_page(target or _page_of(visit.request))
    response = await visit.page("signin.html", status, problem=problem, target=target)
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


async def sign_out(visit: Visit) -> Response:
    response = see_other("/signin")
    await visit.site.access.sign_out(visit.request, response)
    return response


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


public_routes: Routes = {"GET /signin": with_link, "POST /signin": with_token}
routes: Routes = {"POST /signout": sign_out}
