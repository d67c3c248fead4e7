"""Reads the stored jobs in the form of their files, and stores what a tool remembers."""

import json
import uuid
from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from runwright.errors import Conflict
from runwright.gate import carried
from runwright.gate.approvals.records import Rule
from runwright.gate.approvals.rules import links, rules_of
from runwright.json_values import canonical
from runwright.rights import Rights
from runwright.saved import storage, uses
from runwright.saved.job_files.records import (
    CarriedEntry,
    JobFile,
    JobFolder,
    RuleEntry,
    ScheduleEntry,
    ScheduleLimits,
    StateFile,
    ToolFiles,
)
from runwright.saved.records import SavedTool
from runwright.store.tables.saved import saved_items, saved_tools, schedules
from runwright.store.tables.tools import carried_writes


def read_jobs(connection: Connection, user: str, with_state: bool) -> JobFolder:
    """Reads the live version of each tool. The order of all parts depends only on their content."""
    rules, timed = read_rules(connection, user), defaultdict(list)
    for row in connection.execute(select(schedules).filter_by(owner=user)):
        timed[row.tool].append(schedule_entry(row))
    tools = []
    for tool in sorted(storage.latest(connection, user), key=lambda each: each.name):
        job = JobFile(
            mounts=None if uses.mounts_in(tool.uses) else tool.mounts,
            schedules=sorted(timed[tool.name], key=lambda each: str(each.id)),
            rules=[entry for entry, _ in rules[tool.name]],
        )
        state = read_state(connection, user, tool) if with_state else None
        tools.append(ToolFiles(tool.name, tool.filename, tool.code, job, tool.locks, state))
    return JobFolder(tools, [entry for entry, _ in rules[None]])


def schedule_entry(row: Row[Any]) -> ScheduleEntry:
    return ScheduleEntry(
        **{name: getattr(row, name) for name in ("id", "webhook", "watch", "timezone", "max_usd")},
        cron=row.cron or None,
        paused=row.is_paused,
        arguments=json.loads(row.arguments),
        limits=ScheduleLimits.of(Rights.from_json(row.rights)),
    )


def read_rules(connection: Connection, user: str) -> dict[str | None, list[tuple[RuleEntry, Rule]]]:
    """Groups the current rules by their outermost tool. Those that hold everywhere have None."""
    found = defaultdict(list)
    for rule in rules_of(connection, user, earlier=False):
        chain = [link.partition("@")[0] for link in links(rule.within)]
        fields = rule.model_dump(include={"server", "tool", "only_reads", "fixed", "match"})
        entry = RuleEntry.model_construct(**fields, through=chain[1:], schedule=rule.schedule_id)
        found[chain[0] if chain else None].append((entry, rule))
    for pairs in found.values():
        pairs.sort(key=lambda pair: (pair[0].server, pair[0].tool, pair[0].key))
    return found


def read_state(connection: Connection, user: str, tool: SavedTool) -> StateFile:
    # A run may go on meanwhile. It drops its writes as it stores their items, so they come first.
    query = select(carried_writes).filter_by(owner=user, job=carried.OF_TOOL + tool.name)
    writes = [_carried_entry(row, tool) for row in connection.execute(query)]
    query = select(schedules).filter_by(owner=user, tool=tool.name)
    since = {row.id: row.succeeded_tick for row in connection.execute(query) if row.succeeded_tick}
    items = defaultdict(list)
    query = select(*saved_items.c["handler", "key"]).filter_by(owner=user, tool=tool.name)
    for handler, key in connection.execute(query):
        items[handler].append(key)
    return StateFile(
        state=storage.read_state(connection, user, tool.name),
        since=dict(sorted(since.items())),
        items={handler: sorted(keys) for handler, keys in sorted(items.items())},
        carried=sorted(writes, key=lambda each: (each.created_at, each.fingerprint)),
    )


def replace_state(connection: Connection, user: str, name: str, new: StateFile) -> None:
    """Replaces all that a tool remembers. Raises if it is running."""
    tool = storage.find(connection, user, name)
    its_row = select(saved_tools.c.turn).filter_by(owner=user, name=name).with_for_update()
    if connection.scalar(its_row):
        raise Conflict(f"{name} is running, or was cut short. Let a run of it end, and try again.")
    for schedule_id, tick in new.since.items():
        connection.execute(update(schedules).filter_by(id=schedule_id), {"succeeded_tick": tick})
    storage.replace_state(connection, user, tool.name, new.state)
    its, job = {"owner": user, "tool": tool.name}, carried.OF_TOOL + tool.name
    connection.execute(delete(saved_items).filter_by(**its))
    if items := {(handler, key) for handler, keys in new.items.items() for key in keys}:
        connection.execute(insert(saved_items), [its | {"handler": h, "key": k} for h, k in items])
    carried.forget(connection, user, job)
    for write in new.carried:
        row = write.model_dump(exclude={"is_of_this_version"}) | {
            "id": uuid.uuid4().hex,
            "owner": user,
            "job": job,
            "version": tool.version if write.is_of_this_version else 0,
            "arguments": canonical(write.arguments),
            "result": write.result and json.dumps(write.result),
        }
        connection.execute(insert(carried_writes), row)


def _carried_entry(row: Row[Any], tool: SavedTool) -> CarriedEntry:
    values = {name: json.loads(getattr(row, name) or "null") for name in ("arguments", "result")}
    fields = row._asdict() | values | {"is_of_this_version": row.version == tool.version}
    return CarriedEntry(**{name: fields[name] for name in CarriedEntry.model_fields})
