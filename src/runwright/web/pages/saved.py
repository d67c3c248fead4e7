"""The list of jobs, a job's overview and history, and the form that runs it.

Nothing on a job's pages asks for approval, and a schedule may have other rights than this process.
So a token that can't approve may only look, and run or dry-run a saved version.
"""

from __future__ import annotations

import asyncio
import shutil
import tempfile
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, Field
from starlette.responses import HTMLResponse, Response

from runwright.alerts.records import HomeStatus
from runwright.errors import Conflict
from runwright.saved.records import FILE, SavedTool, Schedule
from runwright.store.artifacts import as_bytes
from runwright.unicode import to_utf8
from runwright.web.site import DOWNLOAD_TYPE, Moment, Routes, Visit, download_headers, see_other
from runwright.web.views import jobs
from runwright.web.views.tool_form import arguments_from

if TYPE_CHECKING:
    from runwright.saved.reports.inspection import JobSummary

JOBS_AT_ONCE = 10
LATEST_RUNS = 5
RUNS_AT_ONCE = 25


class ListQuery(BaseModel):
    q: str = ""
    page: int = Field(1, ge=1, le=1_000_000)


class ExportQuery(BaseModel):
    state: bool = False


class VersionQuery(BaseModel):
    version: int | None = None


class JobHistoryQuery(BaseModel):
    status: Literal["unfinished", "completed", "failed", "canceled"] | None = None
    schedule: str | None = None
    until: date | None = Field(None, ge=date(1971, 1, 1), le=date(8999, 1, 1))
    before: Moment | None = None
    empty: bool = False
    """Whether to list each empty firing."""


class ToolRunForm(VersionQuery, extra="allow"):
    """The form that runs a tool. Its extra fields are the tool's arguments."""


@dataclass(frozen=True)
class JobList:
    status: HomeStatus
    noticed: list[Schedule]
    count: int
    shown: list[tuple[jobs.JobRow, JobSummary]]


async def job_list(visit: Visit, limit: int, offset: int = 0, words: str = "") -> JobList:
    """Judge all jobs, and sum up one page of them. Those in trouble come first."""
    inspector, user = visit.app.inspector, visit.user
    status, noticed = await visit.app.incidents.status(user), await inspector.with_notices(user)
    wanted = words.lower().split()
    names = [name for name in await inspector.names(user) if all(w in name.lower() for w in wanted)]
    rows = {each.name: each for each in jobs.rows(names, status, noticed)[offset : offset + limit]}
    summaries = await inspector.summaries(user, list(rows))
    return JobList(status, noticed, len(names), [(rows[each.name], each) for each in summaries])


async def live_tool(visit: Visit) -> SavedTool:
    return await visit.app.saved.get(visit.user, visit["name"])


async def show_list(visit: Visit) -> Response:
    wanted = visit.query(ListQuery)
    found = await job_list(visit, JOBS_AT_ONCE, (wanted.page - 1) * JOBS_AT_ONCE, wanted.q)
    has_more = wanted.page * JOBS_AT_ONCE < found.count
    return await visit.page("saved.html", jobs=found, has_more=has_more, **dict(wanted))


async def show(visit: Visit) -> Response:
    app, user, tool = visit.app, visit.user, await live_tool(visit)
    if (version := visit.query(VersionQuery).version) not in (None, tool.version):
        return see_other(f"/saved/{tool.name}/versions?version={version}")
    return await visit.page(
        "saved_tool.html",
        tool=tool,
        schedules=await app.schedules.all(user, tool.name),
        incidents=[each for each in await app.incidents.open(user) if each.tool == tool.name],
        history=await app.saved.history(user, tool.name, LATEST_RUNS, fold=True),
    )


async def show_history(visit: Visit) -> Response:
    tool, wanted = await live_tool(visit), visit.query(JobHistoryQuery)
    end_of_day = datetime.combine(wanted.until, time.max, UTC) if wanted.until else None
    found = await visit.app.saved.history(
        visit.user,
        tool.name,
        RUNS_AT_ONCE + 1,
        wanted.schedule,
        status=wanted.status,
        before=wanted.before or end_of_day,
        fold=not wanted.empty,
    )
    return await visit.page(
        "job_history.html",
        tool=tool,
        wanted=wanted,
        history=found[:RUNS_AT_ONCE],
        has_more=len(found) > RUNS_AT_ONCE,
        schedules=await visit.app.schedules.all(visit.user, tool.name),
    )


async def download(visit: Visit) -> Response:
    tool = await visit.app.saved.get(visit.user, visit["name"], visit.query(VersionQuery).version)
    headers = {"Content-Disposition": f'attachment; filename="{tool.filename}"'}
    return Response(tool.code, headers=headers, media_type="text/plain")


async def export(visit: Visit) -> Response:
    """Answer with a zip file of the folder that `runwright export` writes, and of its notes."""
    state = visit.query(ExportQuery).state
    with tempfile.TemporaryDirectory() as temporary:
        folder = (root := Path(temporary).resolve() / "export") / "jobs"
        try:
            done = await visit.app.job_files.export(
                visit.user, folder, state=state, prune=False, force=False
            )
        except Conflict as error:
            raise Conflict(str(error).replace(f"{root}/", "")) from None
        if notes := "".join(f"{note}\n" for note in done.notes).replace(f"{root}/", ""):
            (root / "NOTES.txt").write_bytes(to_utf8(notes))
        packed = await asyncio.to_thread(shutil.make_archive, str(root), "zip", root)
        content = await asyncio.to_thread(Path(packed).read_bytes)
    return Response(content, headers=download_headers("jobs.zip"), media_type=DOWNLOAD_TYPE)


async def download_output(visit: Visit) -> Response:
    found = await visit.app.runs.artifact(visit.user, visit["id"], FILE + visit["path"])
    content = as_bytes(found.artifact_type, found.content)
    return Response(content, headers=download_headers(visit["path"]), media_type=DOWNLOAD_TYPE)


async def run(visit: Visit) -> Response:
    form = await visit.form(ToolRunForm)
    tool = await visit.app.saved.get(visit.user, visit["name"], form.version)
    if tool.version != (await live_tool(visit)).version:
        await visit.require_approver()  # An earlier version still has the rules that it was given.
    arguments = arguments_from(tool.input_schema, form.model_extra or {})
    run_id = await visit.app.saved.start(visit.user, tool.name, arguments, version=tool.version)
    return see_other(f"/runs/{run_id}")


async def dry_run(visit: Visit) -> Response:
    form, tool = await visit.form(ToolRunForm), await live_tool(visit)
    if form.version not in (None, tool.version):
        raise Conflict(f"Version {tool.version} is live now. Reload the page to try that one.")
    arguments = arguments_from(tool.input_schema, form.model_extra or {})
    tried = await visit.app.saved.test(visit.user, tool.name, arguments=arguments)
    return await fragment(visit, "job_test.html", tried=tried, title="A dry run")


async def delete(visit: Visit) -> Response:
    await visit.require_approver()
    await visit.app.saved.delete(visit.user, visit["name"])
    return see_other("/saved")


async def fragment(visit: Visit, template: str, /, **values: object) -> Response:
    """Answer with a part of a page, which the page's script puts in its place."""
    return HTMLResponse(to_utf8(await visit.render(template, **values)))


routes: Routes = {
    "GET /saved": show_list,
    "GET /saved/_export": export,
    "GET /saved/{name}": show,
    "GET /saved/{name}/history": show_history,
    "GET /saved/{name}/file": download,
    "GET /runs/{id}/files/{path:path}": download_output,
    "POST /saved/{name}/run": run,
    "POST /saved/{name}/dry-run": dry_run,
    "POST /saved/{name}/delete": delete,
}
