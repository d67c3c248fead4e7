"""What a job keeps between its runs, and what it may do."""

from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import Response

from runwright.errors import InvalidInput
from runwright.gate.approvals.forms import NotJson, parse_json
from runwright.web.pages.saved import ListQuery, live_tool
from runwright.web.site import Routes, Visit, see_other

ITEMS_AT_ONCE = 25
MOST_CARRIED = 100


class StateForm(BaseModel):
    state: str = Field(title="The state")
    replaces: str | None = None


async def show_state(visit: Visit) -> Response:
    from runwright.saved.storage import state_digest

    app, user, tool, wanted = visit.app, visit.user, await live_tool(visit), visit.query(ListQuery)
    state, offset = await app.saved.state(user, tool.name), (wanted.page - 1) * ITEMS_AT_ONCE
    items = await app.inspector.items(user, tool, ITEMS_AT_ONCE + 1, offset, wanted.q.strip())
    carried = await app.inspector.carried(user, tool, MOST_CARRIED + 1)
    return await visit.page(
        "job_state.html",
        tool=tool,
        memory=state,
        digest=state_digest(state),
        items=items[:ITEMS_AT_ONCE],
        has_more=len(items) > ITEMS_AT_ONCE,
        carried=carried[:MOST_CARRIED],
        has_more_carried=len(carried) > MOST_CARRIED,
        **dict(wanted),
    )


async def set_state(visit: Visit) -> Response:
    await visit.require_approver()
    tool, form = await live_tool(visit), await visit.form(StateForm)
    try:
        state: Any = parse_json(form.state)
    except NotJson as error:
        raise InvalidInput(f"The state is not JSON: {error}.") from None
    await visit.app.saved.set_state(visit.user, tool.name, state, replaces=form.replaces)
    return see_other(f"/saved/{tool.name}/state")


async def show_rights(visit: Visit) -> Response:
    app, user, tool = visit.app, visit.user, await live_tool(visit)
    return await visit.page(
        "job_rights.html",
        tool=tool,
        rules=await app.inspector.rules(user, tool),
        schedules=await app.schedules.all(user, tool.name),
        rights=await app.inspector.schedule_rights(user, tool.name),
    )


async def revoke(visit: Visit) -> Response:
    await visit.require_approver()
    tool = await live_tool(visit)
    await visit.app.approvals.revoke(visit.user, [visit["id"]])
    return see_other(f"/saved/{tool.name}/rights")


routes: Routes = {
    "GET /saved/{name}/state": show_state,
    "POST /saved/{name}/state": set_state,
    "GET /saved/{name}/rights": show_rights,
    "POST /saved/{name}/rules/{id}/revoke": revoke,
}
