"""Saved tools: their code and versions, a form to run or schedule one, and their history.

Nothing here asks for approval, and a schedule may have other rights than this process. So a token
that can't approve may only look, and run a tool.
"""

from itertools import islice

from pydantic import BaseModel
from starlette.responses import Response

from runwright.saved.records import FILE
from runwright.store.artifacts import as_bytes
from runwright.web.site import DOWNLOAD_TYPE, Routes, Visit, download_headers, see_other
from runwright.web.views.tool_form import arguments_from

PAST_RUNS = 50
VERSIONS = 100
NEXT_TIMES = 3


class VersionQuery(BaseModel):
    version: int | None = None


class ToolRunForm(VersionQuery, extra="allow"):
    """The form that runs a tool. Its extra fields are the tool's arguments."""


class ScheduleForm(BaseModel, extra="allow"):
    """The form that schedules a tool. Its extra fields are the tool's arguments."""

    cron: str = ""
    timezone: str | None = None


async def show_list(visit: Visit) -> Response:
    tools = await visit.app.saved.latest(visit.user)
    schedules = await visit.app.schedules.all(visit.user)
    return await visit.page("saved.html", tools=tools, schedules=schedules)


async def show(visit: Visit) -> Response:
    from runwright.saved.cron import Cron

    saved, user = visit.app.saved, visit.user
    tool = await saved.get(user, visit["name"], visit.query(VersionQuery).version)
    schedules = await visit.app.schedules.all(user, tool.name)
    later = {}
    for each in schedules:
        cron = Cron(each.cron or "", each.timezone)
        ticks = cron.ticks_after(each.next_run) if each.cron and each.next_run else iter(())
        later[each.schedule_id] = [cron.local(tick) for tick in islice(ticks, NEXT_TIMES - 1)]
    return await visit.page(
        "saved_tool.html",
        tool=tool,
        versions=await saved.versions(user, tool.name, VERSIONS),
        schedules=schedules,
        later=later,
        history=await saved.history(user, tool.name, PAST_RUNS, fold=True),
        memory=await saved.state(user, tool.name),
    )


async def download(visit: Visit) -> Response:
    tool = await visit.app.saved.get(visit.user, visit["name"], visit.query(VersionQuery).version)
    headers = {"Content-Disposition": f'attachment; filename="{tool.filename}"'}
    return Response(tool.code, headers=headers, media_type="text/plain")


async def download_output(visit: Visit) -> Response:
    found = await visit.app.runs.artifact(visit.user, visit["id"], FILE + visit["path"])
    content = as_bytes(found.artifact_type, found.content)
    return Response(content, headers=download_headers(visit["path"]), media_type=DOWNLOAD_TYPE)


async def run(visit: Visit) -> Response:
    form = await visit.form(ToolRunForm)
    tool = await visit.app.saved.get(visit.user, visit["name"], form.version)
    arguments = arguments_from(tool.input_schema, form.model_extra or {})
    run_id = await visit.app.saved.start(visit.user, tool.name, arguments, version=tool.version)
    return see_other(f"/runs/{run_id}")


async def delete(visit: Visit) -> Response:
    await visit.require_approver()
    await visit.app.saved.delete(visit.user, visit["name"])
    return see_other("/saved")


async def add_schedule(visit: Visit) -> Response:
    await visit.require_approver()
    form = await visit.form(ScheduleForm)
    tool = await visit.app.saved.get(visit.user, visit["name"])
    arguments = arguments_from(tool.input_schema, form.model_extra or {})
    await visit.app.schedules.create(visit.user, tool.name, form.cron, arguments, form.timezone)
    return see_other(f"/saved/{tool.name}")


async def pause_schedule(visit: Visit) -> Response:
    await visit.require_approver()
    return see_other(f"/saved/{(await visit.app.schedules.pause(visit.user, visit['id'])).tool}")


async def resume_schedule(visit: Visit) -> Response:
    await visit.require_approver()
    return see_other(f"/saved/{(await visit.app.schedules.resume(visit.user, visit['id'])).tool}")


async def fire_schedule(visit: Visit) -> Response:
    await visit.require_approver()
    return see_other(f"/runs/{await visit.app.schedules.run_now(visit.user, visit['id'])}")


async def delete_schedule(visit: Visit) -> Response:
    await visit.require_approver()
    return see_other(f"/saved/{(await visit.app.schedules.delete(visit.user, visit['id'])).tool}")


routes: Routes = {
    "GET /saved": show_list,
    "GET /saved/{name}": show,
    "GET /saved/{name}/file": download,
    "GET /runs/{id}/files/{path:path}": download_output,
    "POST /saved/{name}/run": run,
    "POST /saved/{name}/delete": delete,
    "POST /saved/{name}/schedules": add_schedule,
    "POST /schedules/{id}/pause": pause_schedule,
    "POST /schedules/{id}/resume": resume_schedule,
    "POST /schedules/{id}/run": fire_schedule,
    "POST /schedules/{id}/delete": delete_schedule,
}
