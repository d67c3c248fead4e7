"""The home page: what needs the person, how each job fares, recent work, search and spending."""

import asyncio

from pydantic import BaseModel
from starlette.responses import Response

from runwright.web.pages.saved import job_list
from runwright.web.site import Routes, Visit
from runwright.web.views.chart import DAYS, spending_chart

RECENT = 6
MOST_JOBS = 8
MOST_NEEDS, ALL_NEEDS = 6, 1000


class HomeQuery(BaseModel):
    q: str = ""
    all: bool = False
    """Whether to list everything that needs the person."""


async def show(visit: Visit) -> Response:
    app, user, wanted = visit.app, visit.user, visit.query(HomeQuery)
    words, most = wanted.q.strip(), ALL_NEEDS if wanted.all else MOST_NEEDS
    found, runs = await asyncio.gather(
        app.notebooks.search(user, words, RECENT, in_cells=True),
        app.runs.recent(user, limit=RECENT, words=words, fold=True),
    )
    work = {"q": words, "notebooks": found.notebooks, "runs": runs}
    if words:
        return await visit.page("search.html", **work)
    jobs = await job_list(visit, MOST_JOBS)
    incidents = sorted(jobs.status.incidents, key=lambda each: each.approval_id is None)[:most]
    waiting = await app.approvals.named(user, [x.approval_id for x in incidents if x.approval_id])
    return await visit.page(
        "home.html",
        **work,
        jobs=jobs,
        most=most,
        incidents=incidents,
        approvals={each.id: each for each in waiting},
        questions=await app.runs.recent(user, limit=ALL_NEEDS, asking=True),
        chart=spending_chart(await app.models.spending(user, DAYS)),
    )


routes: Routes = {"GET /": show}
