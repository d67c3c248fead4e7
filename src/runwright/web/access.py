"""Authenticates requests by token, session cookie or one-time link, and limits their rate."""

from __future__ import annotations

import math
import re
import secrets
import time
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from limits import RateLimitItemPerMinute
from limits.aio.storage import MemoryStorage
from limits.aio.strategies import FixedWindowRateLimiter
from sqlalchemy import ColumnElement, delete, insert, select
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from runwright.app import App
from runwright.clock import now
from runwright.store.database import Database
from runwright.store.tables.server import tokens, web_sessions
from runwright.store.tokens import HOW_TO_CREATE, PREFIX, Tokens, hash_secret
from runwright.web.oidc.records import Identity, NotAllowed, ProviderDown, SignInRefused
from runwright.web.oidc.users import KnownUsers

if TYPE_CHECKING:
    from runwright.web.oidc.sign_in import SignIn

CHALLENGE = {"WWW-Authenticate": 'Bearer realm="runwright"'}
CROSS_SITE = (
    "This change did not come from runwright's own page, so it was refused. "
    "From a script, send `Authorization: Bearer TOKEN`."
)
OTHER_USER = "Another user has signed in since this page was loaded, so nothing was done."
FILES_PATH = re.compile(r"/notebooks/[^/]+/files(/|\Z)")
"""The only part of the page that an access token from the provider opens."""


@dataclass(frozen=True)
class Session:
    user: str
    token_id: str | None = None
    """The token from `runwright token` that opened the session, if one did."""
    identity: Identity | None = None
    """What the provider said about the user, if it signed them in."""
    can_approve: bool = True

    @property
    def name(self) -> str:
        return self.identity.name if self.identity else self.user


class Access:
    """Decides which user a request is from, and whether it may go ahead."""

    def __init__(self, app: App, *, is_local: bool) -> None:
        self.is_local = is_local
        """True under `runwright web`, and False on a shared server."""
        self.rate = RateLimit(app.settings.rate_limit)
        self.provider: SignIn | None = None
        self.known_users = KnownUsers(app.db)
        self._settings = app.settings
        self._tokens = Tokens(app.db)
        self._sessions = Sessions(app.db)
        if app.settings.oidc_issuer and not is_local:
            from runwright.web.oidc import sign_in

            self.provider = sign_in.SignIn(app.settings, app.settings.public_url)

    async def admit(self, request: Request) -> str:
        """Return the request's user. Raises if it is anonymous, cross-site or over the rate."""
        authorization = request.headers.get("authorization", "")
        if authorization.partition(" ")[0].lower() == "bearer":
            session = await self.by_bearer(authorization)
            if session.identity and not FILES_PATH.match(request.scope["path"]):
                raise HTTPException(403, "An agent's token opens only /mcp and notebooks' files.")
        elif found := await self.by_cookie(request):
            session = found
            # A browser also sends the cookie with requests that another site's page makes.
            if request.method not in ("GET", "HEAD") and not is_from_page(request):
                raise HTTPException(403, CROSS_SITE)
        else:
            raise self._unauthorized("Sign in, or send `Authorization: Bearer TOKEN`.", False)
        # A tab names the user whose page it shows, and all tabs of a browser share one cookie.
        if unquote(request.headers.get("runwright-user", "")) not in ("", session.user):
            raise HTTPException(412, OTHER_USER)
        if too_fast := await self.rate.count(session.user):
            raise HTTPException(429, *too_fast)
        request.state.session = session
        return session.user

    async def by_bearer(self, authorization: str) -> Session:
        """Return the session of an `Authorization` header. Raises an HTTP error if it has none."""
        scheme, _, secret = authorization.partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        if self.provider and secret and not secret.startswith(PREFIX):
            try:
                identity = await self.provider.verify_access_token(secret)
            except NotAllowed as error:
                raise HTTPException(403, str(error)) from None
            except SignInRefused as error:
                raise self._unauthorized(str(error), True) from None
            except ProviderDown:
                # After a 401, a client would throw away a token that may be good.
                message = "The sign-in provider can't be asked for this token's key. Try again."
                raise HTTPException(503, message, {"Retry-After": "10"}) from None
            await self.known_users.remember(identity)
            return Session(identity.user, identity=identity, can_approve=False)
        if secret and (session := await self.by_token(secret)):
            return session
        cause = "This token is unknown or revoked." if secret else "This server needs a token."
        send = "Sign in with OAuth, or send" if self.provider else "Send"
        message = f"{cause} {send} `Authorization: Bearer TOKEN`. {HOW_TO_CREATE}"
        raise self._unauthorized(message, bool(secret))

    async def by_token(self, secret: str) -> Session | None:
        """Return the session of a token from `runwright token`."""
        if (token := await self._tokens.verify(secret)) is None:
            return None
        return self._if_allowed(Session(token.user, token.id, can_approve=token.can_approve))

    async def by_cookie(self, request: Request) -> Session | None:
        secret = request.cookies.get(_cookie_name(request))
        return self._if_allowed(await self._sessions.find(secret)) if secret else None

    async def by_link(self, secret: str) -> Session | None:
        """Return the session of a sign-in link, and use the link up."""
        return self._if_allowed(await self._sessions.end(secret, is_link=True))

    async def new_link(self) -> str:
        """Return a path that signs the local user in, once."""
        lifetime = timedelta(seconds=self._settings.web_link_seconds)
        session = Session(self._settings.user)
        return f"/signin?link={await self._sessions.open(session, lifetime, is_link=True)}"

    async def sign_in(self, request: Request, response: Response, session: Session) -> None:
        lifetime = timedelta(days=self._settings.web_session_days)
        # A proxy that ends TLS may not say so, but the browser does.
        is_https = request.headers.get("origin", str(request.url)).startswith("https:")
        if session.identity and self.provider:
            await self.known_users.remember(session.identity)
            # The provider is asked again soon, since it may have closed the account.
            lifetime = min(lifetime, timedelta(hours=self._settings.oidc_session_hours))
            is_https = self.provider.site.startswith("https:")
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

    def _if_allowed(self, session: Session | None) -> Session | None:
        if session is None or (self.is_local and session.user == self._settings.user):
            return session
        # Any other user needs a right that can be withdrawn, and a jail for their code.
        is_listed = session.identity and self.provider and self.provider.allows(session.identity)
        has_right = session.token_id or is_listed
        return session if has_right and self._settings.sandbox != "none" else None

    def _unauthorized(self, message: str, had_token: bool) -> HTTPException:
        challenge = self.provider.challenge(had_token=had_token) if self.provider else CHALLENGE
        return HTTPException(401, message, challenge)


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
    """Name the cookie after the port, since servers on one host would otherwise share it."""
    return f"runwright_{request.url.port}" if request.url.port else "runwright"


class Sessions:
    """Stores browser sessions and one-time sign-in links, by the hashes of their secrets."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def open(self, session: Session, lifetime: timedelta, *, is_link: bool = False) -> str:
        """Store a new session or link, and return its secret."""
        secret = secrets.token_urlsafe(32)
        entry = insert(web_sessions).values(
            sha256=hash_secret(secret),
            owner=session.user,
            token_id=session.token_id,
            identity=session.identity and asdict(session.identity),
            is_link=is_link,
            expires_at=now() + lifetime,
        )
        await self._db.write(lambda connection: connection.execute(entry))
        return secret

    async def find(self, secret: str) -> Session | None:
        columns = (*web_sessions.c["owner", "token_id", "identity"], tokens.c.can_approve)
        joined = select(*columns).outerjoin_from(web_sessions, tokens)
        query = joined.where(_valid(secret, is_link=False))
        if (
            row := await self._db.read(lambda connection: connection.execute(query).first())
        ) is None:
            return None
        identity = Identity(**row.identity) if row.identity else None
        return Session(row.owner, row.token_id, identity, row.can_approve is not False)

    async def end(self, secret: str, *, is_link: bool = False) -> Session | None:
        """Delete a session or link, and return it. Of concurrent callers, only one gets it."""
        change = delete(web_sessions).where(_valid(secret, is_link=is_link))
        ended = change.returning(*web_sessions.c["owner", "token_id"])
        rows = await self._db.write_durably(ended)
        return Session(*rows[0]) if rows else None


def _valid(secret: str, *, is_link: bool) -> ColumnElement[bool]:
    columns = web_sessions.c
    is_current = (columns.is_link == is_link) & (columns.expires_at > now())
    return (columns.sha256 == hash_secret(secret)) & is_current


class TooFast(NamedTuple):
    message: str
    headers: dict[str, str]


class RateLimit:
    """Counts each user's HTTP requests, to the page and to MCP together."""

    def __init__(self, per_minute: int) -> None:
        self._rate = RateLimitItemPerMinute(per_minute)
        self._limiter = FixedWindowRateLimiter(MemoryStorage())

    async def count(self, user: str) -> TooFast | None:
        """Count a request. Return the refusal's message and headers if it is over the limit."""
        if await self._limiter.hit(self._rate, user):
            return None
        window = await self._limiter.get_window_stats(self._rate, user)
        wait = max(1, math.ceil(window.reset_time - time.time()))
        message = f"More than {self._rate.amount} requests a minute. Try again in {wait} s."
        return TooFast(message, {"Retry-After": str(wait)})
