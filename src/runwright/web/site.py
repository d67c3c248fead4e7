"""The state that all requests share, and the object that each route's handler is given."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, TypeVar
from urllib.parse import quote

from pydantic import AwareDatetime, BaseModel, Field, ValidationError
from pydantic.config import ExtraValues
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from runwright.app import App
from runwright.errors import DatabaseDown, InvalidInput, RunwrightError
from runwright.unicode import to_utf8
from runwright.web.access import Access
from runwright.web.views.wording import describe_fields

if TYPE_CHECKING:
    from jinja2 import Environment

DOWNLOAD_TYPE = "application/octet-stream"
KEY_FIELD = "once"
"""The hidden field that holds a form's idempotency key."""
FORM_TYPES = ("application/x-www-form-urlencoded", "multipart/form-data")
OTHER_FIELD = re.compile(rf"argument\.|{KEY_FIELD}$")
"""The fields that a form may leave empty, beside those of its model."""
NO_CONTENT = re.compile(rb"\s*(\{\s*\}\s*)?")
USE_A_WEBHOOK = "To hand a job a payload, use `runwright schedules add TOOL --webhook KIND`."
Model = TypeVar("Model", bound=BaseModel)
Moment = Annotated[
    AwareDatetime, Field(gt=datetime(1970, 1, 1, tzinfo=UTC), lt=datetime(9000, 1, 1, tzinfo=UTC))
]
"""The time at which a page of a list ends. The bounds keep zone conversions from overflowing."""


class Forbidden(RunwrightError):
    """The user is signed in, but with a token that may not do this."""


class Site:
    """The app, access control and templates behind the web page."""

    def __init__(self, app: App, *, is_local: bool) -> None:
        self.app = app
        self.access = Access(app, is_local=is_local)

    @cached_property
    def templates(self) -> Environment:
        """The templates, loaded on first use, since most servers are only used by agents."""
        from runwright.web.views.environment import build_environment

        return build_environment(self.app.settings, is_local=self.access.is_local)


@dataclass(frozen=True)
class Visit:
    """One request, with helpers to parse it and render a page. `user` is empty before sign-in."""

    site: Site
    request: Request
    user: str = ""

    @property
    def app(self) -> App:
        return self.site.app

    def __getitem__(self, name: str) -> str:
        """Return a path parameter."""
        return str(self.request.path_params[name])

    def query(self, model: type[Model]) -> Model:
        given = {name: value for name, value in self.request.query_params.items() if value}
        return _parsed(model, given)

    async def form(self, model: type[Model]) -> Model:
        """Parse the posted form. A field that was left empty counts as unset."""
        extra = model.model_config.get("extra", "forbid")
        if not (self._has_form or NO_CONTENT.fullmatch(await self.request.body())):
            raise InvalidInput(f"This address takes a form, and the body is none. {USE_A_WEBHOOK}")
        async with self.request.form(
            max_files=0, max_part_size=self.app.settings.body_limit
        ) as form:
            # `curl -d` calls any body a form. JSON or text then is one field with no value.
            for name in (name for name, text in form.items() if not text):
                if name not in model.model_fields and not OTHER_FIELD.match(name):
                    raise InvalidInput(f"The form has no field {name[:80]!r}. {USE_A_WEBHOOK}")
            # A browser sends each line break as CRLF.
            given = {name: str(text).replace("\r\n", "\n") for name, text in form.items() if text}
        given.pop(KEY_FIELD, None)
        return _parsed(model, given, extra)

    async def refuse_body(self) -> None:
        """Raise if the body has more than a form's key, or an empty object."""
        body = await self.request.body()  # The request keeps it, for the action's key.
        if not NO_CONTENT.fullmatch(body):
            form = await self.request.form(max_files=0) if self._has_form else {}
            if set(form) != {KEY_FIELD}:
                raise InvalidInput(f"This address takes no body. {USE_A_WEBHOOK}")

    @property
    def _has_form(self) -> bool:
        return self.request.headers.get("content-type", "").startswith(FORM_TYPES)

    async def json(self, model: type[Model]) -> Model:
        return _parsed(model, await self.request.body() or b"{}", "forbid")

    @property
    def can_approve(self) -> bool:
        """False for an agent's token, and for a session that was opened with one."""
        return bool(self.request.state.session.can_approve)

    async def require_approver(self) -> None:
        if not self.can_approve:
            raise Forbidden("This token can't answer approvals: it was made with --no-approve.")

    async def render(self, template: str, /, **values: object) -> str:
        """Render a template in a thread, so that a long notebook doesn't block other calls."""
        values |= {"user": self.user, "request": self.request}
        return await asyncio.to_thread(
            lambda: self.site.templates.get_template(template).render(values)
        )

    async def page(self, template: str, status: int = 200, /, **values: object) -> Response:
        waiting: list[str] = []
        with contextlib.suppress(DatabaseDown):  # The page may be reporting that very outage.
            if self.user and status < 500:
                waiting = await self.app.approvals.pending_ids(self.user)
        values |= {"waiting_count": len(waiting), "can_approve": self.user and self.can_approve}
        html = await self.render(template, **values)
        return HTMLResponse(to_utf8(html), status)


Handler = Callable[[Visit], Awaitable[Response]]
Routes = dict[str, Handler]
"""Handlers by method and path, as in `GET /runs/{id}`."""


def download_headers(path: str) -> dict[str, str]:
    """Return the headers that make a browser save a file, and never show it as a page of ours."""
    return {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2])}",
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }


def see_other(path: str) -> Response:
    return RedirectResponse(path, 303)


def _parsed(
    model: type[Model], given: dict[str, str] | bytes, extra: ExtraValues | None = None
) -> Model:
    try:
        if isinstance(given, bytes):
            return model.model_validate_json(given, extra=extra)
        return model.model_validate(given, extra=extra)
    except ValidationError as error:
        raise InvalidInput(describe_fields(model, error)) from None
