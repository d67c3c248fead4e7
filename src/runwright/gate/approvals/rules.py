"""Reads and writes rules, and keeps those inside saved tools in step with the tools' versions.

A rule's `within` is a chain of links, such as `outer@3 > inner@1`. Each function runs inside
one transaction.
"""

import json
from collections.abc import Callable, Collection, Sequence

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from runwright.clock import now
from runwright.errors import InvalidInput, NotFound
from runwright.gate.approvals import patterns
from runwright.gate.approvals.records import (
    Approval,
    Decision,
    NewApproval,
    Rule,
    new_id,
    topic,
    within,
)
from runwright.json_values import canonical
from runwright.store.durability import sync_on_commit
from runwright.store.notifications import notify
from runwright.store.tables.approvals import approval_rules
from runwright.store.tables.saved import saved_runs, saved_tools

_R = approval_rules.c
_OF_TOOL = (_R.server == bindparam("of")) & (_R.tool == bindparam("named"))
_RULES = select(approval_rules).where(
    _R.owner == bindparam("user"), _OF_TOOL, _R.schedule_id.is_(None)
)
_ONLY_READS = _RULES.where(_R.only_reads)
_RULES_OF_FIRING = (
    select(approval_rules)
    .join(saved_runs, saved_runs.c.schedule_id == _R.schedule_id)
    .where(saved_runs.c.run_id == bindparam("run"))
)


def only_reads(connection: Connection, user: str, server: str, tool: str) -> bool:
    """Whether the person has said that the tool only reads."""
    return bool(connection.scalar(_ONLY_READS, {"user": user, "of": server, "named": tool}))


def rules_of(connection: Connection, user: str, earlier: bool) -> list[Rule]:
    """Lists the current rules, or else those of saved tools' earlier"""
    latest = latest_links(connection, user)
    query = select(approval_rules).where(_R.owner == user).order_by(_R.created_at)
    rules = map(_rule, connection.execute(query))
    return [rule for rule in rules if latest.issuperset(links(rule.within)) != earlier]


def add_rule(connection: Connection, approval: Approval, decision: Decision) -> Rule:
    """Stores the rule that a decision makes, or returns an equal rule that already exists."""
    arguments = approval.arguments if approval.edited is None else approval.edited
    if missing := [name for name in decision.fixed if name not in arguments]:
        raise InvalidInput(
            f"{approval.id} has no argument {missing[0][:100]!r} to keep fixed. "
            f"It has: {', '.join(map(ascii, arguments))[:500] or 'none'}."
        )
    if problem := patterns.mismatch(decision.match, arguments):
        raise InvalidInput(f"The rule would not allow {approval.id}, which still waits. {problem}")
    fixed = {name: arguments[name] for name in decision.fixed}
    reads = decision.only_reads
    place = None if reads else approval.within
    wanted = (canonical(fixed), decision.match, place, reads)
    tool = {"user": approval.user, "of": approval.server, "named": approval.tool}
    for rule in map(_rule, connection.execute(_RULES, tool)):
        if (canonical(rule.fixed), rule.match, rule.within, rule.only_reads) == wanted:
            return rule
    names = {"server": approval.server, "tool": approval.tool, "match": decision.match}
    rule = Rule(id=new_id(), fixed=fixed, within=place, only_reads=reads, created_at=now(), **names)
    insert_rule(connection, approval.user, rule)
    return rule


def revoke(connection: Connection, user: str, ids: Sequence[str]) -> list[Rule]:
    change = delete(approval_rules).where(_R.owner == user, _R.id.in_(ids))
    revoked = [_rule(row) for row in connection.execute(change.returning(approval_rules))]
    if unknown := set(ids) - {rule.id for rule in revoked}:
        raise NotFound(
            f"No rule has the id {min(unknown)[:100]!r}. `runwright approvals rules` shows yours."
        )
    notify(connection, topic(user))
    sync_on_commit(connection)
    return revoked


def insert_rule(connection: Connection, user: str, rule: Rule) -> None:
    conditions = {"fixed": json.dumps(rule.fixed), "match": json.dumps(rule.match)}
    connection.execute(insert(approval_rules), dict(rule) | conditions | {"owner": user})


def rule_allowing(connection: Connection, user: str, call: NewApproval) -> Rule | None:
    """Returns the first rule that allows a call: one for its tool, or else for its schedule."""
    rows = list(connection.execute(_RULES, {"user": user, "of": call.server, "named": call.tool}))
    if call.run_id:
        rows += connection.execute(_RULES_OF_FIRING, {"run": call.run_id})
    for rule in map(_rule, rows):
        if call.is_always_confirmed and (rule.only_reads or rule.schedule_id):
            continue
        if rule.allows(call, within(call.scopes)):
            return rule
    return None


def links(within: str | None) -> list[str]:
    return within.split(" > ") if within else []


def latest_links(connection: Connection, user: str) -> set[str]:
    query = select(*saved_tools.c["name", "version"]).where(saved_tools.c.owner == user)
    return {f"{name}@{version}" for name, version in connection.execute(query)}


def move_rules(connection: Connection, user: str, old: Collection[str], new: str) -> None:
    """Gives the rules of some links to another. Of rules that are then equal, one is kept."""
    query = select(approval_rules).where(_R.owner == user, _R.within.is_not(None))
    seen = set()
    for row in connection.execute(query.order_by(_R.created_at)).all():
        place = " > ".join(new if link in old else link for link in links(row.within))
        conditions = tuple(canonical(json.loads(each or "{}")) for each in (row.fixed, row.match))
        if (key := (place, row.server, row.tool, row.schedule_id, conditions)) in seen:
            connection.execute(delete(approval_rules).where(_R.id == row.id))
        elif place != row.within:
            connection.execute(update(approval_rules).where(_R.id == row.id).values(within=place))
        seen.add(key)


def copy_rules(connection: Connection, user: str, ids: Collection[str], old: str, new: str) -> None:
    """Lets some rules of one link hold for another too."""
    query = select(approval_rules).where(_R.owner == user, _R.id.in_(ids))
    for row in connection.execute(query).all():
        place = " > ".join(new if link == old else link for link in links(row.within))
        copy = row._asdict() | {"id": new_id(), "within": place}
        connection.execute(insert(approval_rules), copy)
    move_rules(connection, user, [], new)


def drop_rules(connection: Connection, user: str, is_dead: Callable[[str], bool]) -> None:
    """Deletes the rules that have a dead link."""
    rows = connection.execute(select(_R.id, _R.within).where(_R.owner == user))
    if dead := [row.id for row in rows if any(map(is_dead, links(row.within)))]:
        connection.execute(delete(approval_rules).where(_R.id.in_(dead)))


def drop_rules_of_tool(connection: Connection, user: str, server: str, name: str) -> None:
    """Deletes the rules that hold inside a saved tool, and those that allow calling it."""
    drop_rules(connection, user, lambda link: link.startswith(f"{name}@"))
    of_calls = delete(approval_rules).filter_by(owner=user, server=server, tool=name)
    connection.execute(of_calls.where(_R.schedule_id.is_(None)))


def _rule(row: Row[*tuple[object, ...]]) -> Rule:
    conditions = {"fixed": json.loads(row.fixed), "match": json.loads(row.match or "{}")}
    return Rule(**row._asdict() | conditions)
