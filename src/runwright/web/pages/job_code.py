"""A job's code: the editor with its tests, and the versions."""

import asyncio

from pydantic import BaseModel, Field
from starlette.responses import Response

from runwright.errors import Conflict, InvalidInput, NotFound, RunwrightError
from runwright.gate.approvals.forms import parse_arguments, split_names
from runwright.saved.dry.results import DryRunResult
from runwright.saved.records import NewTool, Schedule
from runwright.web.pages.saved import VersionQuery, fragment, live_tool
from runwright.web.site import Routes, Visit, see_other

VERSIONS_AT_ONCE = 15
MOST_FIRINGS_TRIED = 3
PAST, ARGUMENTS = "past", "arguments"
NEW = "/saved/_new"
"""The editor of a job that doesn't exist yet. No tool's name starts with an underscore."""


class VersionsQuery(VersionQuery):
    before: int | None = Field(None, ge=1, lt=2**31)


class Acceptance(BaseModel):
    """What the person was shown: the live version, the change, and whether it breaks anything."""

    replaces: int | None = None
    reviewed: str | None = None
    force: bool = False


class EditorForm(Acceptance):
    code: str = Field(title="The code")
    name: str = ""
    """The name of a new job."""
    base: int | None = None
    """The version from which the edit started."""
    input: str = PAST
    """What a test runs on: `past`, `arguments`, or a schedule's id."""
    count: int = Field(10, title="The number of runs")
    arguments: str = "{}"
    keep_rules: bool = False


class UpgradeForm(BaseModel):
    keep_rules: str = ""
    """The ids of the rules that the page showed, if they are to be kept."""


class RepairForm(BaseModel):
    hint: str | None = None


async def show_new(visit: Visit) -> Response:
    return await visit.page("new_job.html", name="", here=NEW)


async def show_editor(visit: Visit) -> Response:
    try:
        tool = await live_tool(visit)
    except NotFound:  # The browser may still have an edit of the deleted job, under this address.
        return await visit.page("new_job.html", 404, name=visit["name"], here=NEW)
    return await visit.page(
        "job_code.html",
        tool=tool,
        schedules=await visit.app.inspector.reaching(visit.user, tool.name),
        can_repair=visit.app.models.provider.configured and not tool.is_notebook,
    )


async def test(visit: Visit) -> Response:
    name, form = await _read_editor(visit)
    tried = await visit.app.saved.test(
        visit.user,
        name,
        code=form.code,
        against=form.count if form.input == PAST else None,
        arguments=parse_arguments(form.arguments) if form.input == ARGUMENTS else None,
        schedule_id=None if form.input in (PAST, ARGUMENTS) else form.input,
    )
    title = {PAST: "On past runs", ARGUMENTS: "A dry run"}.get(form.input, "If it fired now")
    return await fragment(visit, "job_test.html", tried=tried, title=title)


async def review(visit: Visit) -> Response:
    """Show what a save would change, and what the failing schedules would then do at once."""
    from runwright.saved.versions.changes import digest

    saved, user = visit.app.saved, visit.user
    name, form = await _read_editor(visit)
    change = await saved.review(user, NewTool(name, form.code))
    failing = [each for each in await visit.app.inspector.reaching(user, name) if each.problem]

    async def next_firing(schedule: Schedule) -> DryRunResult | str:
        """Try the firing, or say why that can't be done."""
        try:
            return await saved.test(user, name, code=form.code, schedule_id=schedule.schedule_id)
        except RunwrightError as error:
            return str(error)

    return await fragment(
        visit,
        "job_review.html",
        here=f"/saved/{name}" if "name" in visit.request.path_params else NEW,
        change=change,
        reviewed=digest(change),
        base=form.base,
        failing=failing,
        firings=[(each, await next_firing(each)) for each in failing[:MOST_FIRINGS_TRIED]],
    )


async def save(visit: Visit) -> Response:
    name, form = await _read_editor(visit)
    await visit.app.saved.save(
        visit.user,
        NewTool(name, form.code),
        force=form.force,
        keep_rules=form.keep_rules,
        replaces=form.replaces if "name" in visit.request.path_params else 0,
        reviewed=form.reviewed,
    )
    return see_other(f"/saved/{name}")


async def repair(visit: Visit) -> Response:
    await visit.require_approver()
    tool, form = await live_tool(visit), await visit.form(RepairForm)
    done = await visit.app.planner.repair(visit.user, tool.name, hint=form.hint)
    return see_other(
        f"/approvals?id={done.proposal.id}" if done.proposal else f"/runs/{done.run_id}"
    )


async def show_versions(visit: Visit) -> Response:
    from runwright.saved.versions.changes import difference, digest

    saved, user, wanted = visit.app.saved, visit.user, visit.query(VersionsQuery)
    tool = await live_tool(visit)
    shown = await saved.get(user, tool.name, wanted.version)
    earlier = next(iter(await saved.versions(user, tool.name, 1, shown.version)), None)
    versions = await saved.versions(user, tool.name, VERSIONS_AT_ONCE + 1, wanted.before)
    is_live = shown.version == tool.version
    going_back = None if is_live else await visit.app.inspector.going_back(user, shown)
    return await visit.page(
        "job_versions.html",
        tool=tool,
        shown=shown,
        change=earlier and await asyncio.to_thread(difference, tool.name, earlier, shown),
        going_back=going_back,
        reviewed=going_back and digest(going_back),
        versions=versions[:VERSIONS_AT_ONCE],
        has_more=len(versions) > VERSIONS_AT_ONCE,
        before=wanted.before,
    )


async def restore(visit: Visit) -> Response:
    await visit.require_approver()
    tool, form = await live_tool(visit), await visit.form(Acceptance)
    await visit.app.saved.restore(visit.user, tool.name, int(visit["number"]), **dict(form))
    return see_other(f"/saved/{tool.name}/versions")


async def upgrade(visit: Visit) -> Response:
    await visit.require_approver()
    tool, form = await live_tool(visit), await visit.form(UpgradeForm)
    kept = split_names(form.keep_rules)
    done = await visit.app.saved.upgrade(visit.user, tool.name, keep_rules=kept)
    if not (done.added or done.removed):
        raise InvalidInput(f"Version {done.version} has the newest packages that fit.")
    return see_other(f"/saved/{done.name}/versions")


async def _read_editor(visit: Visit) -> tuple[str, EditorForm]:
    """Return the job's name and the posted form. A new job's name must be free."""
    await visit.require_approver()
    if "name" in visit.request.path_params:
        return (await live_tool(visit)).name, await visit.form(EditorForm)
    form = await visit.form(EditorForm)
    await visit.app.saved.check_name(visit.user, name := form.name.strip())
    if name in await visit.app.inspector.names(visit.user):
        raise Conflict(f"You have a job named {name} already. Choose another name.")
    return name, form


routes: Routes = {
    f"GET {NEW}": show_new,
    f"POST {NEW}/test": test,
    f"POST {NEW}/review": review,
    f"POST {NEW}/save": save,
    "GET /saved/{name}/code": show_editor,
    "POST /saved/{name}/test": test,
    "POST /saved/{name}/review": review,
    "POST /saved/{name}/save": save,
    "POST /saved/{name}/repair": repair,
    "GET /saved/{name}/versions": show_versions,
    "POST /saved/{name}/versions/{number:int}/restore": restore,
    "POST /saved/{name}/upgrade": upgrade,
}
