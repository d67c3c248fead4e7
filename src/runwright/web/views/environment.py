"""The templates, and the filters that they use."""

import json
import secrets
import sys
from datetime import datetime
from functools import partial
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from runwright.clock import now
from runwright.gate.approvals import display, forms
from runwright.models.prices import format_usd
from runwright.notebooks.html.blocks import blocks, verdict
from runwright.notebooks.html.markup import Attachments, Formatter
from runwright.settings import Settings
from runwright.web.views import approval_view, jobs, tool_form
from runwright.web.views.wording import (
    in_cell_words,
    in_job_words,
    in_page_words,
    node_name,
    without_hint,
)

MINUTE, HOUR, DAY = 60, 3600, 86_400
LANGUAGE_NAMES = {"python": "Python", "typescript": "TypeScript", "javascript": "JavaScript"}


def build_environment(settings: Settings, *, is_local: bool) -> Environment:
    environment = Environment(
        loader=PackageLoader("runwright.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    formatter = Formatter(settings.web_format_limit)
    environment.filters.update(
        code=formatter.code,
        markdown=formatter.markdown,
        blocks=partial(blocks, formatter),
        verdict=verdict,
        worded=in_page_words,
        in_cell_words=in_cell_words,
        in_job_words=in_job_words,
        without_hint=without_hint,
        node_name=node_name,
        usd=usd,
        ago=ago,
        duration=duration,
        until=until,
        counted=counted,
        pretty_json=partial(json.dumps, indent=2, ensure_ascii=False),
    )
    environment.tests["under_way"] = lambda call: approval_view.is_under_way(call, settings)
    environment.globals.update(
        settings=settings,
        is_local=is_local,
        languages=LANGUAGE_NAMES,
        python=sys.executable,
        once=once,
        display=display,
        tool_form=tool_form,
        approval_view=approval_view,
        approval_forms=forms,
        job_words=jobs,
        attachments_at=attachments_at,
    )
    return environment


def once() -> Markup:
    """Return the hidden field with a fresh idempotency key, for a form that changes something."""
    return Markup('<input type="hidden" name="once" value="{}">').format(secrets.token_urlsafe(12))


def attachments_at(cell_path: str) -> Attachments:
    # A browser would take `../` out of the address, and ask for another page.
    return lambda name: (
        f"{cell_path}/attachments/{quote(name, safe='')}" if name.strip(".") else None
    )


def usd(amount: float) -> str:
    """Format dollars: to the cent from $1 up, and below that to three significant digits."""
    return format_usd(round(amount, 2) if amount >= 1 else float(f"{amount:.3g}"))


def ago(moment: datetime) -> str:
    """Format a time relative to now, since the server doesn't know the reader's time zone."""
    seconds = until(moment, None)
    if seconds >= 14 * DAY:
        return f"{moment.day} {moment:%b %Y}"
    for unit, name in ((DAY, "d"), (HOUR, "h"), (MINUTE, "min")):
        if seconds >= unit:
            return f"{seconds // unit:.0f} {name} ago"
    return "just now"


def until(start: datetime, end: datetime | None) -> float:
    """Return the seconds from `start` to `end`, or to now if there is no end."""
    return max(0, ((end or now()) - start).total_seconds())


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < MINUTE:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), MINUTE)
    return (
        f"{minutes} min {rest} s" if minutes < MINUTE else f"{minutes // 60} h {minutes % 60} min"
    )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
