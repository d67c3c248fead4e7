"""Who a request is from, and whether it may go ahead."""

import math
from datetime import timedelta

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from runwright.app import App
from runwright.store.tokens import Tokens
from runwright.web.rate import RateLimit
from runwright.web.sessions import Session, Sessions

CHALLENGE = {"WWW-Authenticate": 'Bearer realm="runwright"'}
CROSS_SITE = (
    "This change did not come from runwright's own page, so it was refused. "
    "From a script, send `Authorization: Bearer TOKEN`."
)


class Access:
    def __init__(self, app: App, *, is_local: bool) -> None:
        self.is_local = is_local
        """Under `runwright web`, as opposed to a shared server."""
        self.rate = RateLimit(app.settings.rate_limit)
        self._settings = app.settings
        self._tokens = Tokens(app.db)
        self._sessions = Sessions(app.db)

    async def admit(self, request: Request) -> str:
        """Gives the user, or raises."""
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer"
        session = await (self.by_token(secret) if has_token else self.by_cookie(request))
        if session is None:
            raise HTTPException(401, "Sign in, or send `Authorization: Bearer TOKEN`.", CHALLENGE)
        # A browser adds the cookie by itself, also to what another page makes it send.
        if not has_token and request.method not in ("GET", "HEAD") and not is_from_page(request):
            raise HTTPException(403, CROSS_SITE)
        if too_fast := await self.rate.count(session.user):
            raise HTTPException(429, *too_fast)
        request.state.token_id = session.token_id
        return session.user

    async def can_approve(self, request: Request) -> bool:
        """For a request that was admitted. A session can if the token that opened it can."""
        token_id = request.state.token_id
        return token_id is None or await self._tokens.can_approve(token_id)

    async def by_token(self, secret: str) -> Session | None:
        token = await self._tokens.verify(secret)
        return self._if_welcome(Session(token.user, token.id)) if token else None

    async def by_cookie(self, request: Request) -> Session | None:
        secret = request.cookies.get(_cookie_name(request))
        return self._if_welcome(await self._sessions.find(secret)) if secret else None

    async def by_link(self, secret: str) -> Session | None:
        """This uses the link up."""
        return self._if_welcome(await self._sessions.end(secret, is_link=True))

    async def new_link(self) -> str:
        """A path that signs the local user in, once."""
        lifetime = timedelta(seconds=self._settings.web_link_seconds)
        session = Session(self._settings.user, None)
        return f"/signin?link={await self._sessions.open(session, lifetime, is_link=True)}"

    async def sign_in(self, request: Request, response: Response, session: Session) -> None:
        lifetime = timedelta(days=self._settings.web_session_days)
        # A proxy that ends TLS may not say so, but the browser does.
        is_https = request.headers.get("origin", str(request.url)).startswith("https:")
        response.set_cookie(
            _cookie_name(request),
            await self._sessions.open(session, lifetime),
            max_age=math.ceil(lifetime.total_seconds()),
            httponly=True,
            secure=is_https,
            samesite="lax",
        )

    async def sign_out(self, request: Request, response: Response) -> None:
        await self._sessions.end(request.cookies.get(_cookie_name(request), ""))
        response.delete_cookie(_cookie_name(request), httponly=True)

    def _if_welcome(self, session: Session | None) -> Session | None:
        if session is None or (self.is_local and session.user == self._settings.user):
            return session
        # Others need a token, which can be revoked, and a jail for their code.
        return session if session.token_id and self._settings.sandbox != "none" else None


def is_from_page(request: Request) -> bool | None:
    """Whether a browser says that our own page sent this. None if no browser says anything.

    SameSite isn't enough: to a cookie, every port of localhost is the same site.
    """
    if site := request.headers.get("sec-fetch-site"):
        return site == "same-origin"
    if origin := request.headers.get("origin"):
        return origin.partition("://")[2] == request.headers.get("host")
    return None


def _cookie_name(request: Request) -> str:
    """Cookies know no ports, so two servers on one host would sign each other out."""
    return f"runwright_{request.url.port}" if request.url.port else "runwright"
