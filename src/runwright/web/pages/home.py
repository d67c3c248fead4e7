"""Recent notebooks and runs, search, and spending."""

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
    found, runs, spending, failing = await asyncio.gather(
        app.notebooks.search(user, words, RECENT, in_cells=True),
        app.runs.recent(user, limit=RECENT, words=words),
        app.models.spending(user, DAYS),
        app.schedules.failing(user),
    )
    chart = spending_chart(spending)
    return await visit.page(
        "home.html", q=words, notebooks=found.notebooks, runs=runs, chart=chart, failing=failing
    )


routes: Routes = {"GET /": show}
