"""Keeps the rules that were made inside saved tools in step with those tools' versions.

A rule's `within` is a chain of links, such as `outer@3 > inner@1`. Each function runs inside
one transaction.
"""

import json
import secrets
from collections.abc import Callable, Collection

from sqlalchemy import Connection, delete, insert, select, update

from runwright.json_values import canonical
from runwright.store.tables.approvals import approval_rules
from runwright.store.tables.saved import saved_tools

_R = approval_rules.c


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
        copy = row._asdict() | {"id": secrets.token_hex(6), "within": place}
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
