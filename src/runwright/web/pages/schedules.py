"""A job's schedules: the forms that add and edit one, a webhook's secret, and the events."""

from typing import Literal

from pydantic import BaseModel, Field
from starlette.responses import Response

from runwright.errors import Conflict, InvalidInput
from runwright.json_values import JsonObject
from runwright.saved.records import EventState, SavedTool, Schedule
from runwright.web.pages.saved import fragment, live_tool
from runwright.web.site import Routes, Visit, see_other
from runwright.web.views import jobs
from runwright.web.views.tool_form import arguments_from

EVENTS_AT_ONCE = 25


class KindQuery(BaseModel):
    kind: Literal["cron", "webhook", "watch"] = "cron"


class Times(BaseModel):
    cron: str | None = None
    timezone: str | None = None


class ScheduleQuery(BaseModel):
    state: EventState | None = None
    before: int | None = Field(None, ge=1, lt=2**31)
    event: str | None = None
    reveal: bool = False
    stored: bool = False
    """Whether a secret has just been stored."""


class FireQuery(BaseModel):
    retries: str | None = None
    """The failed run that the page showed as the schedule's last."""


class ReplayQuery(BaseModel):
    done: bool = False
    """Whether the page showed the event as done."""


class ScheduleForm(Times, extra="allow"):
    """The extra fields are the tool's arguments, for the `version` that the page showed."""

    version: int | None = None
    max_usd: float | None = Field(None, title="The budget", allow_inf_nan=False)
    rights: str | None = None
    """This process's rights, as the page showed them."""


class NewScheduleForm(ScheduleForm):
    webhook: str | None = None
    watch: str | None = None


class EditScheduleForm(ScheduleForm):
    new_rights: bool = False
    replaces: str | None = None
    """The digest of the settings that the form was filled with."""


class SecretForm(BaseModel):
    secret: str = Field(title="The sender's secret", repr=False)


async def show_new(visit: Visit) -> Response:
    from runwright.saved.schedules.webhooks import VERIFIERS

    return await visit.page(
        "new_schedule.html",
        tool=await live_tool(visit),
        kind=visit.query(KindQuery).kind,
        senders=list(VERIFIERS),
        own_rights=visit.app.inspector.own_rights(visit.user),
    )


async def show(visit: Visit) -> Response:
    app, user, wanted = visit.app, visit.user, visit.query(ScheduleQuery)
    schedule = await app.schedules.get(user, visit["id"], with_secret=True)
    if wanted.reveal:
        await visit.require_approver()
    page = (wanted.state, EVENTS_AT_ONCE + 1, wanted.before)
    events = [] if schedule.cron else await app.triggers.events(user, schedule.schedule_id, *page)
    rights = await app.inspector.schedule_rights(user, schedule.tool)
    return await visit.page(
        "schedule.html",
        tool=await app.saved.get(user, schedule.tool),
        schedule=schedule.model_copy(update={} if wanted.reveal else {"secret": None}),
        has_secret=schedule.secret is not None,
        digest=_digest(schedule),
        incidents=jobs.incidents_of(schedule, await app.incidents.open(user)),
        wanted=wanted,
        events=events[:EVENTS_AT_ONCE],
        has_more=len(events) > EVENTS_AT_ONCE,
        content=wanted.event and await app.inspector.event(user, wanted.event),
        rights=rights.get(schedule.schedule_id, []),
        own_rights=app.inspector.own_rights(user),
    )


async def show_times(visit: Visit) -> Response:
    """Say in words when a cron expression fires, while it is being typed."""
    from runwright.saved.schedules.cron import Cron

    typed, cron, problem = visit.query(Times), None, None
    try:
        cron = Cron.parse(typed.cron, typed.timezone) if typed.cron else None
    except InvalidInput as error:
        problem = str(error)
    return await fragment(visit, "cron_times.html", cron=cron, problem=problem)


async def add(visit: Visit) -> Response:
    await visit.require_approver()
    tool, form = await live_tool(visit), await visit.form(NewScheduleForm)
    _check_rights(visit, form)
    made = await visit.app.schedules.create(
        visit.user,
        tool.name,
        form.cron,
        await _arguments(visit, tool, form),
        form.timezone,
        webhook=form.webhook,
        watch=form.watch,
        max_usd=form.max_usd,
    )
    if made.webhook:
        return see_other(f"/schedules/{made.schedule_id}?reveal=true#webhook")
    return _to_job(made)


async def edit(visit: Visit) -> Response:
    await visit.require_approver()
    found = await visit.app.schedules.get(visit.user, visit["id"])
    tool = await visit.app.saved.get(visit.user, found.tool)
    form = await visit.form(EditScheduleForm)
    if not (form.timezone and form.max_usd is not None and (form.cron or not found.cron)):
        raise InvalidInput(
            "A schedule needs its times, its time zone and its budget. Fill them in."
        )
    if form.replaces not in (None, _digest(found)):
        raise Conflict(
            "The schedule was changed since this form was drawn, so nothing was saved. Reload the "
            "page to see it as it is now. What you have typed stays."
        )
    if form.new_rights:
        _check_rights(visit, form)
    is_same_time = (form.cron, form.timezone) == (found.cron, found.timezone)
    edited = await visit.app.schedules.edit(
        visit.user,
        found.schedule_id,
        # New times would drop a tick that is owed.
        cron=None if is_same_time else form.cron,
        timezone=None if is_same_time else form.timezone,
        arguments=await _arguments(visit, tool, form, found.arguments),
        max_usd=None if form.max_usd == found.max_usd else form.max_usd,
        keep_rights=not form.new_rights,
    )
    return _to_job(edited)


async def pause(visit: Visit) -> Response:
    await visit.require_approver()
    return _to_job(await visit.app.schedules.pause(visit.user, visit["id"]))


async def resume(visit: Visit) -> Response:
    await visit.require_approver()
    return _to_job(await visit.app.schedules.resume(visit.user, visit["id"]))


async def fire(visit: Visit) -> Response:
    await visit.require_approver()
    found = await visit.app.schedules.get(visit.user, visit["id"])
    # After a retry that has worked, another firing would send all of its writes again.
    if visit.query(FireQuery).retries not in (None, found.last_run_id):
        raise Conflict(
            f"The schedule has fired again since, and that run is {found.last_status}. "
            "So nothing was started."
        )
    run_id = await visit.app.schedules.run_now(visit.user, found.schedule_id)
    return see_other(f"/runs/{run_id}")


async def dry_run(visit: Visit) -> Response:
    found = await visit.app.schedules.get(visit.user, visit["id"])
    tried = await visit.app.saved.test(visit.user, found.tool, schedule_id=found.schedule_id)
    return await fragment(visit, "job_test.html", tried=tried, title="If it fired now")


async def delete(visit: Visit) -> Response:
    await visit.require_approver()
    return _to_job(await visit.app.schedules.delete(visit.user, visit["id"]))


async def set_secret(visit: Visit) -> Response:
    await visit.require_approver()
    found = await visit.app.schedules.get(visit.user, visit["id"])
    secret = (await visit.form(SecretForm)).secret
    await visit.app.triggers.set_secret(visit.user, found.schedule_id, secret)
    return see_other(f"/schedules/{found.schedule_id}?stored=true#webhook")


async def renew_secret(visit: Visit) -> Response:
    await visit.require_approver()
    await visit.app.triggers.set_secret(visit.user, visit["id"], None)
    return see_other(f"/schedules/{visit['id']}?reveal=true#webhook")


async def replay_event(visit: Visit) -> Response:
    await visit.require_approver()
    event_id, shown = f"{visit['id']}-{visit['number']}", visit.query(ReplayQuery)
    event = await visit.app.triggers.replay(visit.user, event_id, if_done=shown.done)
    return see_other(f"/schedules/{event.schedule_id}#events")


async def skip_event(visit: Visit) -> Response:
    await visit.require_approver()
    event = await visit.app.triggers.skip(visit.user, f"{visit['id']}-{visit['number']}")
    return see_other(f"/schedules/{event.schedule_id}#events")


async def _arguments(
    visit: Visit, tool: SavedTool, form: ScheduleForm, stored: JsonObject | None = None
) -> JsonObject:
    """Read the arguments, unless the form was drawn for a version with other parameters."""
    shown = await visit.app.saved.get(visit.user, tool.name, form.version)
    if shown.input_schema != tool.input_schema:
        raise Conflict(
            f"Version {tool.version} was saved meanwhile, and takes other arguments: "
            f"{tool.signature}. Nothing was changed. Reload the page to get its fields."
        )
    return arguments_from(tool.input_schema, form.model_extra or {}, stored)


def _check_rights(visit: Visit, form: ScheduleForm) -> None:
    """Refuses to give a schedule this process's rights, if the form showed others."""
    if form.rights not in (None, str(visit.app.inspector.own_rights(visit.user))):
        raise Conflict(
            "The server has other rights than when this form was drawn, so nothing was saved. "
            "Reload the page to see them. What you have typed stays."
        )


def _digest(schedule: Schedule) -> str:
    from runwright.saved.storage import state_digest

    return state_digest(schedule.model_dump(include={"cron", "timezone", "arguments", "max_usd"}))


def _to_job(schedule: Schedule) -> Response:
    return see_other(f"/saved/{schedule.tool}")


routes: Routes = {
    "GET /saved/{name}/schedules": show_new,
    "POST /saved/{name}/schedules": add,
    "GET /cron": show_times,
    "GET /schedules/{id}": show,
    "POST /schedules/{id}/edit": edit,
    "POST /schedules/{id}/pause": pause,
    "POST /schedules/{id}/resume": resume,
    "POST /schedules/{id}/run": fire,
    "POST /schedules/{id}/dry-run": dry_run,
    "POST /schedules/{id}/delete": delete,
    "POST /schedules/{id}/key": set_secret,
    "POST /schedules/{id}/new-key": renew_secret,
    "POST /schedules/{id}/events/{number:int}/replay": replay_event,
    "POST /schedules/{id}/events/{number:int}/skip": skip_event,
}
