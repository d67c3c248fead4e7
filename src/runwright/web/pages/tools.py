"""The user's other servers, a search of their tools, and the record of calls."""

from typing import Literal

from pydantic import BaseModel
from starlette.responses import Response

from runwright.errors import InvalidInput
from runwright.web.site import Moment, Routes, Visit, see_other

CALLS = 50
MATCHES = 10
WAIT_SECONDS = 1
"""How long to wait for servers. A slower one is shown as starting, and the page asks again."""


class ToolQuery(BaseModel):
    q: str = ""
    server: str | None = None
    before: Moment | None = None


async def show(visit: Visit) -> Response:
    wanted, toolbox = visit.query(ToolQuery), visit.app.tools.for_user(visit.user)
    servers, tools, problem = [], None, None
    try:
        # A person's look asks the connected servers again. The page's own polling doesn't.
        is_polling = "application/json" in visit.request.headers.get("accept", "")
        check: Literal["none", "connected"] = (
            "none" if is_polling or wanted.q or wanted.server else "connected"
        )
        servers = await toolbox.servers_within(WAIT_SECONDS, check)
        asked = [each for each in servers if wanted.server in (None, each.name)]
        if asked and all(each.state != "ready" for each in asked):
            problem = asked[0].problem if wanted.server else wanted.q and "No server is ready."
        elif wanted.q.strip():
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
    await visit.app.tools.for_user(visit.user).servers_within(WAIT_SECONDS, "all")
    return see_other("/tools")


routes: Routes = {"GET /tools": show, "POST /tools/check": check}
