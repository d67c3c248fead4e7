"""The transactions of saved tools: versions, state and history."""

import hashlib
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from runwright.clock import now
from runwright.errors import Conflict, InvalidInput, LimitExceeded, NotFound
from runwright.gate import carried
from runwright.gate.approvals import rules
from runwright.gate.approvals.storage import withdraw_proposals
from runwright.gate.policy import is_in_uses
from runwright.json_values import JsonObject, canonical
from runwright.names import python_name
from runwright.operations.states import UNFINISHED
from runwright.runs import lifecycle
from runwright.saved.records import Definition, Deleted, Firing, JobMemory, PackageLock, SavedTool
from runwright.saved.schedules import events
from runwright.settings.saved import SavedSettings
from runwright.store.database import upsert
from runwright.store.durability import sync_on_commit
from runwright.store.notifications import INCIDENTS, notify
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import (
    saved_items,
    saved_owners,
    saved_runs,
    saved_tools,
    saved_versions,
    schedule_events,
    schedules,
)
from runwright.store.tables.tools import carried_writes
from runwright.tools.server import suggestion
from runwright.tools.source import SAVED

NO_TURN = {"turn": None, "turn_run_id": None, "turn_process": None}

_TOOL, _VERSION = saved_tools.c, saved_versions.c
THE_TOOL = (_TOOL.owner == bindparam("user"), _TOOL.name == bindparam("tool"))
_STATE = select(_TOOL.state).where(*THE_TOOL)
_SET_STATE = update(saved_tools).where(*THE_TOOL)
_VERSIONS = select(saved_versions).where(_VERSION.owner == bindparam("user"))
_OF_TOOL = _VERSIONS.where(_VERSION.name == bindparam("tool"))
_ONE = _OF_TOOL.where(_VERSION.version == bindparam("number"))
_IS_LATEST = (
    (_TOOL.owner == _VERSION.owner)
    & (_TOOL.name == _VERSION.name)
    & (_TOOL.version == _VERSION.version)
)
_LATEST = _VERSIONS.join(saved_tools, _IS_LATEST).order_by(_VERSION.name)
_LATEST_OF_TOOL = _LATEST.where(_VERSION.name == bindparam("tool"))
_LATEST_OF_TOOLS = _LATEST.where(_VERSION.name.in_(bindparam("tools", expanding=True)))
_NAMES = _LATEST.with_only_columns(_VERSION.name)
_TICK = func.coalesce(saved_runs.c.tick, saved_runs.c.created_at)
_FIRING = (
    select(_TICK.label("scheduled_at"), schedules.c.timezone, schedules.c.succeeded_tick)
    .add_columns(schedule_events.c.content)
    .select_from(saved_runs.outerjoin(schedules, schedules.c.id == saved_runs.c.schedule_id))
    .outerjoin(schedule_events, schedule_events.c.id == saved_runs.c.event_id)
    .where(saved_runs.c.run_id == bindparam("run"))
)
_OF_RUN = saved_runs.c.run_id == bindparam("run")
_NOTE_SUCCESS = (
    update(schedules)
    .where(schedules.c.id == bindparam("schedule"))
    .values(succeeded_tick=select(_TICK).where(_OF_RUN).scalar_subquery())
)


def topic(user: str) -> str:
    """Return the topic that is notified when one of the user's tools is saved or deleted."""
    return f"saved:{user}"


def lock(connection: Connection, user: str, *, changes_tools: bool = False) -> None:
    """Serialize one user's changes, so that limits hold and no schedule outlives its tool."""
    raised = {"revision": saved_owners.c.revision + int(changes_tools)}
    row = upsert(connection, saved_owners).values(owner=user, revision=1)
    connection.execute(row.on_conflict_do_update(index_elements=["owner"], set_=raised))
    sync_on_commit(connection)
    if changes_tools:
        notify(connection, topic(user))


def latest(connection: Connection, user: str) -> list[SavedTool]:
    return [_tool(row) for row in connection.execute(_LATEST, {"user": user})]


def names(connection: Connection, user: str) -> list[str]:
    return list(connection.scalars(_NAMES, {"user": user}))


def descriptions(connection: Connection, user: str, tools: Sequence[str]) -> dict[str, str]:
    rows = connection.execute(_LATEST_OF_TOOLS, {"user": user, "tools": list(tools)})
    return {row.name: json.loads(row.definition)["description"] for row in rows}


def find(connection: Connection, user: str, name: str, version: int | None = None) -> SavedTool:
    """Return a version of a tool, by default the latest. `name` may be its Python name."""
    wanted = {"user": user, "tool": name}
    row = connection.execute(_LATEST_OF_TOOL, wanted).first()
    if row is None:
        known = names(connection, user)
        if twin := next((each for each in known if python_name(each) == python_name(name)), None):
            return find(connection, user, twin, version)
        raise NotFound(
            f"There is no saved tool {name[:100]!r}.{suggestion(name, known)} "
            "`runwright tools list --server saved` shows yours."
        )
    if version in (None, row.version):
        return _tool(row)
    is_possible = version is not None and 0 < version < row.version
    if is_possible and (earlier := connection.execute(_ONE, wanted | {"number": version}).first()):
        return _tool(earlier)
    raise NotFound(f"{name} has no version {version}. Its latest is {row.version}.")


def live(connection: Connection, user: str, name: str) -> SavedTool | None:
    """Return the latest version of the tool with exactly this name, if there is one."""
    row = connection.execute(_LATEST_OF_TOOL, {"user": user, "tool": name}).first()
    return _tool(row) if row else None


def versions(
    connection: Connection, user: str, name: str, limit: int, before: int | None = None
) -> list[SavedTool]:
    """List a tool's versions, newest first."""
    wanted = {"user": user, "tool": find(connection, user, name).name}
    query = _OF_TOOL.order_by(_VERSION.version.desc()).limit(limit)
    query = query.where(_VERSION.version < before) if before else query
    return [_tool(row) for row in connection.execute(query, wanted)]


def check_room(connection: Connection, settings: SavedSettings, user: str, name: str) -> None:
    known = names(connection, user)
    if twins := [each for each in known if each != name and python_name(each) == python_name(name)]:
        raise InvalidInput(f"Code can't tell {name} from the saved tool {twins[0]}. Use that name.")
    if name not in known and len(known) >= settings.max_saved_tools:
        raise LimitExceeded(
            f"You have {len(known)} saved tools, which is the limit (--max-saved-tools). "
            "Delete one with `runwright tools delete NAME`."
        )
    count = select(func.count()).where(_VERSION.owner == user, _VERSION.name == name)
    if connection.execute(count).scalar_one() >= settings.max_saved_versions:
        raise LimitExceeded(
            f"{name} has {settings.max_saved_versions} versions, which is the limit "
            "(--max-saved-versions). Delete the tool, or save it under another name."
        )


def is_unchanged(stored: Definition, new: Definition) -> bool:
    """Say whether two versions differ at most in locks and mounts that one has yet to get."""
    has_locks = all(stored.lock_of(x.installer, x.wanted) in (None, x) for x in new.locks)
    is_same_code = stored.code.strip() == new.code.strip()
    return is_same_code and has_locks and stored.mounts in (None, new.mounts)


def add_lock(connection: Connection, user: str, tool: SavedTool, new: PackageLock) -> PackageLock:
    """Stores a lock that the version lacks. If another run was first, gives that run's lock."""
    lock(connection, user)
    row = connection.execute(
        _ONE, {"user": user, "tool": tool.name, "number": tool.version}
    ).first()
    if row is None:  # It was deleted meanwhile.
        return new
    if first := _tool(row).lock_of(new.installer, new.wanted):
        return first
    definition = json.loads(row.definition)
    definition.setdefault("locks", []).append(new.model_dump())
    its_row = (_VERSION.owner == user, _VERSION.name == tool.name, _VERSION.version == tool.version)
    connection.execute(
        update(saved_versions).where(*its_row), {"definition": json.dumps(definition)}
    )
    return new


def predecessor(connection: Connection, user: str, name: str, code: str) -> SavedTool | None:
    """The version whose locks a new one takes: the newest with this code, or else the latest."""
    query, newest = _OF_TOOL.order_by(_VERSION.version.desc()), None
    with connection.execute(query, {"user": user, "tool": name}) as rows:
        for tool in map(_tool, rows):
            if tool.code.strip() == code.strip():
                return tool
            newest = newest or tool
    return newest


def insert_version(
    connection: Connection,
    settings: SavedSettings,
    user: str,
    name: str,
    definition: Definition,
    *,
    takes_rules: bool = True,
) -> SavedTool:
    """Stores the next version. It takes over the rules of earlier ones that are the same."""
    check_room(connection, settings, user, name)
    same = same_versions(connection, user, name, definition) if takes_rules else []
    tool = upsert(connection, saved_tools).values(owner=user, name=name, version=1, state="{}")
    raised = tool.on_conflict_do_update(
        index_elements=["owner", "name"], set_={"version": _TOOL.version + 1}
    )
    number = connection.execute(raised.returning(_TOOL.version)).scalar_one()
    place = {"name": name, "version": number, "created_at": now()}
    stored = {"owner": user, "definition": json.dumps(definition.model_dump())}
    connection.execute(insert(saved_versions), place | stored)
    withdraw_proposals(connection, user, name)
    _note_misfits(connection, user, name, definition)
    for schedule_id in failing_schedules(connection, user, name):  # The version may mend them.
        events.catch_up(connection, schedule_id)
    if same:
        rules.move_rules(connection, user, same, f"{name}@{number}")
    return SavedTool(**place, **dict(definition))


def _note_misfits(connection: Connection, user: str, name: str, new: Definition) -> None:
    """Stores, for each of a tool's schedules, why a new version refuses its arguments, if so."""
    from runwright.saved.versions.breaks import misfit

    query = select(*schedules.c["id", "arguments", "misfit"]).filter_by(owner=user, tool=name)
    for row in connection.execute(query).all():
        problem = misfit(new.input_schema, json.loads(row.arguments))
        said = problem and f"Its arguments don't fit the latest version: {problem}."
        if said != row.misfit:
            connection.execute(update(schedules).filter_by(id=row.id).values(misfit=said))
            notify(connection, INCIDENTS)


def failing_schedules(connection: Connection, user: str, name: str) -> list[str]:
    """Returns the ids of the failing schedules of a tool, and of the tools that may call it."""
    is_failing = (schedules.c.owner == user, schedules.c.problem.is_not(None))
    return [
        row.id
        for row in connection.execute(select(*schedules.c["id", "tool"]).where(*is_failing)).all()
        if row.tool == name or is_in_uses(find(connection, user, row.tool).uses, SAVED, name)
    ]


def same_versions(connection: Connection, user: str, name: str, new: Definition) -> list[str]:
    """Returns the links of the stored versions whose rules a new one would take over."""
    earlier = map(_tool, connection.execute(_OF_TOOL, {"user": user, "tool": name}))
    return [each.link for each in earlier if _is_same(each, new)]


def _is_same(earlier: Definition, new: Definition) -> bool:
    """Says whether two versions run the same code, with the same packages and folders."""
    is_same_code = earlier.code.strip() == new.code.strip()
    return is_same_code and earlier.pins == new.pins and earlier.mounts in (None, new.mounts)


def carried_by(connection: Connection, user: str, name: str) -> ColumnElement[bool]:
    """Returns the condition for the carried writes of a tool, its ticks and its events."""
    job = carried_writes.c.job
    its = job == carried.OF_TOOL + name
    for each in connection.scalars(select(schedules.c.id).filter_by(owner=user, tool=name)):
        its |= job.startswith(carried.OF_FIRING + each, autoescape=True)
    return (carried_writes.c.owner == user) & its


def memory_of(connection: Connection, user: str, name: str) -> JobMemory:
    def count(*conditions: ColumnElement[bool]) -> int:
        return connection.execute(select(func.count()).where(*conditions)).scalar_one()

    name, event = find(connection, user, name).name, schedule_events.c
    its_schedules = select(schedules.c.id).filter_by(owner=user, tool=name)
    is_unfinished = event.state.in_(["waiting", "running", "failed"])
    return JobMemory(
        has_state=bool(read_state(connection, user, name)),
        handled_items=count(saved_items.c.owner == user, saved_items.c.tool == name),
        carried_writes=count(carried_by(connection, user, name)),
        unfinished_events=count(event.schedule_id.in_(its_schedules), is_unfinished),
    )


def remove(connection: Connection, user: str, name: str) -> Deleted:
    """Delete a tool with its versions, state, rules and schedules, and cancel its runs."""
    lock(connection, user, changes_tools=True)
    name, memory = find(connection, user, name).name, memory_of(connection, user, name)
    its_schedules = delete(schedules).where(schedules.c.owner == user, schedules.c.tool == name)
    count = connection.execute(its_schedules).rowcount
    its_runs = (saved_runs.c.owner == user, saved_runs.c.tool == name)
    unfinished = select(runs.c.id).join(saved_runs).where(*its_runs, runs.c.status.in_(UNFINISHED))
    run_ids = connection.scalars(unfinished).all()
    for run_id in run_ids:
        lifecycle.cancel(connection, user, run_id, "Its saved tool was deleted.")
    connection.execute(delete(saved_runs).where(*its_runs))
    connection.execute(delete(saved_versions).where(_VERSION.owner == user, _VERSION.name == name))
    connection.execute(delete(saved_items).filter_by(owner=user, tool=name))
    rules.drop_rules_of_tool(connection, user, SAVED, name)
    withdraw_proposals(connection, user, name)
    carried.forget(connection, user, carried.OF_TOOL + name)
    connection.execute(_SET_STATE, {"user": user, "tool": name, "state": "{}"} | NO_TURN)
    return Deleted(name=name, schedules=count, canceled_runs=len(run_ids), **dict(memory))


def read_state(connection: Connection, user: str, name: str) -> JsonObject:
    state: JsonObject = json.loads(connection.scalar(_STATE, {"user": user, "tool": name}) or "{}")
    return state


def exists(connection: Connection, user: str, tool: str) -> bool:
    row = connection.execute(_NAMES.where(*THE_TOOL), {"user": user, "tool": tool}).first()
    return row is not None


def keep_state(
    connection: Connection, user: str, name: str, before: JsonObject, after: JsonObject
) -> None:
    """Store the keys that the code changed, and leave those that a person may have set."""
    if canonical(before) == canonical(after):
        return
    wanted = {"user": user, "tool": name}
    state = json.loads(connection.scalar(_STATE.with_for_update(), wanted) or "{}")
    for key in before.keys() - after.keys():
        state.pop(key, None)
    for key, value in after.items():
        if key not in before or canonical({key: value}) != canonical({key: before[key]}):
            state[key] = value
    sync_on_commit(connection)
    connection.execute(_SET_STATE, wanted | {"state": json.dumps(state)})


def state_digest(state: JsonObject) -> str:
    return hashlib.sha256(canonical(state).encode()).hexdigest()[:32]


def replace_state(
    connection: Connection, user: str, name: str, state: JsonObject, replaces: str | None = None
) -> None:
    """Replaces a tool's state. With `replaces`, the stored one must have that digest."""
    lock(connection, user)
    wanted = {"user": user, "tool": find(connection, user, name).name}
    stored = json.loads(connection.scalar(_STATE.with_for_update(), wanted) or "{}")
    if replaces not in (None, state_digest(stored)):
        raise Conflict(
            "The state has changed since it was shown, so nothing was stored. With an old state, "
            "the job could repeat its work. Reload, and make your change to the new one."
        )
    connection.execute(_SET_STATE, wanted | {"state": json.dumps(state)})


def firing_of(connection: Connection, run_id: str) -> Firing | None:
    """Return None unless the run is one of a saved tool."""
    row = connection.execute(_FIRING, {"run": run_id}).first()
    return Firing(row[0], row[1], row[2], json.loads(row.content or "null")) if row else None


def note_success(connection: Connection, schedule_id: str, run_id: str) -> None:
    connection.execute(_NOTE_SUCCESS, {"schedule": schedule_id, "run": run_id})


def last_success(connection: Connection, schedule: Row[Any], before: datetime) -> datetime | None:
    """Return the tick of a schedule's last firing that succeeded, up to a moment."""
    its = {"owner": schedule.owner, "tool": schedule.tool, "schedule_id": schedule.id}
    query = select(func.max(_TICK)).select_from(saved_runs).filter_by(**its).join(runs)
    query = query.where(runs.c.status == "completed", before >= _TICK)
    tick: datetime | None = connection.scalar(query)
    return tick


def _tool(row: Row[Any]) -> SavedTool:
    place = {"name": row.name, "version": row.version, "created_at": row.created_at}
    return SavedTool(**place, **json.loads(row.definition))
