"""Compares a version with the live one, and makes it live."""

import difflib
import json
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection, select

from runwright.clock import now
from runwright.errors import Conflict
from runwright.gate.approvals import rules
from runwright.gate.approvals.display import describe_rule
from runwright.gate.approvals.records import Approval, Rule, VersionChange
from runwright.rights import MOUNT, Rights
from runwright.runs.lifecycle import SHOWN_STATUS
from runwright.saved import storage
from runwright.saved.records import Definition, SavedTool, SaveResult
from runwright.saved.schedules import ticks
from runwright.saved.versions.breaks import find_breaks
from runwright.settings.saved import SavedSettings
from runwright.store.tables.runs import runs

MOST_COMPARED_LINES = 5000
"""Comparing can take quadratic time, so longer code is shown whole."""
USE_FORCE = "Change those first, or go on with --force (force=True) and change them afterwards."
NEW_RULES = "When a write waits, `runwright approvals review` can allow it for good."
HOLDS_AGAIN = "It is an earlier version, so this rule holds again: "


@dataclass(frozen=True)
class Terms:
    """What the one who saves a version has agreed to."""

    shown: VersionChange | None = None
    """What a person has approved. The live version must still be the one that it replaces."""
    replaces: int | None = None
    """The version that a person's own save was compared with, which must still be the live one.

    With 0, the tool must not exist.
    """
    reviewed: str | None = None
    """The `digest` of the change that a person has reviewed, which must still be the same."""
    force: bool = False
    """Whether the version may break anything. Otherwise it may break only what was shown."""
    keep_rules: bool | Collection[str] = False
    """Whether the live version's rules are kept, or the ids of those that are."""
    way_on: str = USE_FORCE
    """How a refusal says to go on."""
    model_rights: Rights | None = None
    """For a model's save, the rights that no schedule of the tool may exceed."""


def compare(
    connection: Connection, user: str, name: str, new: Definition, *, with_diff: bool = True
) -> VersionChange:
    """Describes what a version would change, apart from how it would do on past runs."""
    change = difference(name, live := storage.live(connection, user, name), new, with_diff)
    if live is None:
        return change
    breaks, standing = _breaks(connection, user, live, new), rules_inside(connection, user, live)
    same = set(storage.same_versions(connection, user, name, new))
    warnings = [
        HOLDS_AGAIN + describe_rule(each)
        for each in rules.rules_of(connection, user, earlier=True)
        if same.intersection(rules.links(each.within)) - {live.link}
    ]
    return change.model_copy(update={"breaks": breaks, "rules": standing, "warnings": warnings})


def digest(change: VersionChange) -> str:
    """Hashes what a version would break, allow and install."""
    facts = change.model_dump(include={"gained", "lost", "packages_added", "packages_removed"})
    allowed = [each.id for each in change.rules]
    allowed += [each for each in change.warnings if each.startswith(HOLDS_AGAIN)]
    return storage.state_digest(facts | {"breaks": sorted(change.breaks), "rules": sorted(allowed)})


def difference(
    name: str, live: SavedTool | None, new: Definition, with_diff: bool = True
) -> VersionChange:
    """Compares the code, the rights and the packages."""
    had, pins = (_rights(live), live.pins) if live else (set(), set())
    return VersionChange(
        tool=name,
        replaces=live.version if live else None,
        diff=_diff(live.code, new.code) if live and with_diff else None,
        gained=sorted(_rights(new) - had),
        lost=sorted(had - _rights(new)),
        packages_added=sorted(new.pins - pins),
        packages_removed=sorted(pins - new.pins),
    )


def publish(
    connection: Connection,
    settings: SavedSettings,
    user: str,
    name: str,
    new: Definition,
    terms: Terms,
) -> SaveResult:
    """Makes a version the live one, unless the live one is the same. Raises if the terms fail."""
    storage.lock(connection, user, changes_tools=True)
    live, shown = storage.live(connection, user, name), terms.shown
    if terms.model_rights:  # A schedule may have been made during the approval.
        ticks.check_rights(ticks.schedules_reaching(connection, user, name), terms.model_rights)
    if live and storage.is_unchanged(live, new):
        note = f"Version {live.version} is the same, so there is no new one."
        note += f" For newer packages: `runwright tools upgrade {name}`." if new.locks else ""
        if terms.keep_rules and not rules_inside(connection, user, live):
            note += f" Rules are kept only for a new version. {NEW_RULES}"
        return _result(connection, user, live, [note])
    replaces = shown.replaces if shown else terms.replaces
    if (shown or replaces is not None) and (replaces or None) != (live and live.version):
        raise Conflict(
            f"{name} was {f'saved as version {live.version}' if live else 'deleted'} meanwhile, so "
            "the change that was approved no longer holds, and nothing was saved. Start again from "
            "what is there now."
        )
    change = compare(connection, user, name, new, with_diff=False)
    if terms.reviewed not in (None, digest(change)):
        raise Conflict(
            f"What this version of {name} would break, allow or install has changed since it was "
            "shown, so nothing was saved. Reload the page, and review it again."
        )
    breaks, standing = change.breaks, change.rules
    if not terms.force:
        refuse_breaks(name, [x for x in breaks if not (shown and x in shown.breaks)], terms.way_on)
    tool = storage.insert_version(connection, settings, user, name, new)
    notes = [f"This will fail now. {each}" for each in breaks]
    if live and terms.keep_rules:
        kept = {each.id for each in (shown.rules if shown else standing)}
        kept &= kept if terms.keep_rules is True else set(terms.keep_rules)
        rules.copy_rules(connection, user, kept, live.link, tool.link)
    elif live and standing and not rules_inside(connection, user, tool):
        lost = f"The rules of version {live.version} don't hold for it, so its writes wait."
        notes.append(f"{lost} {NEW_RULES}")
    return _result(connection, user, tool, notes + _schedule_notes(connection, user, name))


def save_proposal(connection: Connection, settings: SavedSettings, approval: Approval) -> None:
    """Makes the version in a proposal live, as part of the transaction that approves it."""
    assert approval.change and approval.change.definition
    way_on = "That is new since it was proposed. Deny it, and repair the tool again."
    terms = Terms(approval.change, keep_rules=approval.keeps_rules, way_on=way_on)
    new = Definition(**approval.change.definition)
    publish(connection, settings, approval.user, approval.change.tool, new, terms)


def refuse_breaks(name: str, breaks: list[str], way_on: str) -> None:
    if breaks:
        intro = f"This version of {name} would break what uses it, so nothing was changed."
        raise Conflict("\n".join([intro, *breaks, way_on]))


def rules_inside(connection: Connection, user: str, tool: SavedTool) -> list[Rule]:
    """Lists the rules of a live version, including those for when another tool calls it."""
    current = rules.rules_of(connection, user, earlier=False)
    return [each for each in current if tool.link in rules.links(each.within)]


def _result(connection: Connection, user: str, tool: SavedTool, notes: list[str]) -> SaveResult:
    held = list(map(describe_rule, rules_inside(connection, user, tool)))
    facts = tool.model_dump(include={"name", "version", "signature", "uses"})
    return SaveResult(**facts, rules=held, notes=notes)


def _schedule_notes(connection: Connection, user: str, name: str) -> list[str]:
    """Says which of a tool's schedules are paused or held up, and which now catch up."""
    notes = []
    for row in ticks.schedules_reaching(connection, user, name):
        status = connection.scalar(select(SHOWN_STATUS).where(runs.c.id == row.last_run_id))
        if row.is_paused:
            notes.append(
                f"The schedule {row.id} is paused, so it won't run this version until it is "
                f"resumed, by schedule_update or `runwright schedules resume {row.id}`."
            )
        elif status == "waiting":
            notes.append(
                f"The schedule {row.id} won't run this version yet, since a firing of the earlier "
                "code still waits. Answer it in `runwright approvals review`, or give it up with "
                f"`runwright runs cancel {row.last_run_id}`."
            )
        elif row.problem and row.due_at and row.due_at <= now():
            notes.append(
                f"The schedule {row.id} was failing, and now tries again with this version."
            )
    return notes


def _breaks(connection: Connection, user: str, live: SavedTool, new: Definition) -> list[str]:
    rows = ticks.schedules_of_tool(connection, user, live.name)
    scheduled = {row.id: json.loads(row.arguments) for row in rows}
    return find_breaks(live, new, scheduled, storage.latest(connection, user))


def _rights(version: Definition) -> set[str]:
    return {*version.uses, *(MOUNT + each for each in version.mounts or ())}


def _diff(old: str, new: str) -> str | None:
    before, after = (each.rstrip("\n").split("\n") for each in (old, new))
    if max(len(before), len(after)) > MOST_COMPARED_LINES:
        return None
    return "\n".join(list(difflib.unified_diff(before, after, lineterm=""))[2:])
