"""The user's other servers, a search of their tools, and the record of calls."""

from pydantic import BaseModel
from starlette.responses import Response

from runwright.errors import InvalidInput
from runwright.web.site import Moment, Routes, Visit, see_other

CALLS = 50
MATCHES = 10


class Listing(BaseModel):
    q: str = ""
    server: str | None = None
    before: Moment | None = None


async def show(visit: Visit) -> Response:
    wanted, toolbox = visit.query(Listing), visit.app.tools.for_user(visit.user)
    servers, tools, problem = [], None, None
    try:
        servers = await toolbox.servers()
        if wanted.q.strip():
            tools = (await toolbox.search(wanted.q, server=wanted.server, limit=MATCHES)).tools
        elif wanted.server:
            tools = (await toolbox.list_tools(wanted.server)).tools
    except InvalidInput as error:
        problem = str(error)
    calls = await toolbox.calls(CALLS + 1, wanted.before)
    return await visit.page(
        "tools.html",
        servers=servers,
        tools=tools,
        problem=problem,
        calls=calls[:CALLS],
        has_more=len(calls) > CALLS,
        **dict(wanted),
    )


async def check(visit: Visit) -> Response:
    await visit.app.tools.for_user(visit.user).servers(fresh=True)
    return see_other("/tools")


routes: Routes = {"GET /tools": show, "POST /tools/check": check}
