"""The home page: pending approvals, recent work, search and spending."""

import asyncio

from pydantic import BaseModel
from starlette.responses import Response

from runwright.web.site import Routes, Visit
from runwright.web.views.chart import DAYS, spending_chart

RECENT = 8


class Search(BaseModel):
    q: str = ""


async def show(visit: Visit) -> Response:
    app, user, words = visit.app, visit.user, visit.query(Search).q.strip()
    found, runs, tools, schedules, spending, incidents = await asyncio.gather(
        app.notebooks.search(user, words, RECENT, in_cells=True),
        app.runs.recent(user, limit=RECENT, words=words, fold=True),
        app.saved.latest(user),
        app.schedules.all(user),
        app.models.spending(user, DAYS),
        app.incidents.open(user),
    )
    return await visit.page(
        "home.html",
        q=words,
        notebooks=found.notebooks,
        runs=runs,
        tools=sorted(tools, key=lambda tool: tool.created_at, reverse=True)[:RECENT],
        schedules=schedules,
        incidents=incidents,
        chart=spending_chart(spending),
    )


routes: Routes = {"GET /": show}
