"""Holds back the writes of a home that was restored from a backup.

Such a home is older than the world: its jobs may have sent things that it has no record of. A hold
is a pending approval of the kind `restore`. While it is open, each write of its job is asked as a
`repeat`, which no rule answers.
"""

import json
import uuid
from datetime import datetime

from sqlalchemy import Connection, insert, select, update

from runwright.clock import now
from runwright.gate.approvals import storage
from runwright.gate.approvals.records import new_id
from runwright.gate.approvals.rules import links
from runwright.gate.results import EarlierCall
from runwright.json_values import JsonObject
from runwright.store.tables.approvals import approvals

_A = approvals.c
_OPEN = (_A.kind == "restore") & (_A.state == "pending")


def hold(connection: Connection, user: str, tool: str, version: int, made_at: datetime) -> str:
    """Holds a saved tool, and returns the id of the approval that releases it."""
    ours = select(_A.id).where(_OPEN, _A.owner == user, _A.tool == tool)
    if held := connection.scalar(ours):  # The backup is of a home that was itself restored.
        return str(held)
    row = {
        "id": new_id(),
        "owner": user,
        "kind": "restore",
        "state": "pending",
        "server": "saved",
        "tool": tool,
        "scopes": [f"saved:{tool}@{version}"],
        "created_at": now(),
        "expires_at": storage.NEVER,
        "was_shown": False,
        "calls_left": 0,
        "arguments": "{}",
        "earlier": possible_call({}, made_at).model_dump_json(),
    }
    connection.execute(insert(approvals), row)
    return str(row["id"])


def drop(connection: Connection, user: str, tool: str) -> None:
    storage.withdraw(connection, user, _OPEN & (_A.tool == tool))


def ask_again(connection: Connection, made_at: datetime, expires_at: datetime) -> None:
    """Turns each run's unsent call into a `repeat`, since it may have been sent after the backup.

    An approval that was given, and an allowance for further calls, may have been used up.
    """
    connection.execute(update(approvals).where(_A.calls_left > 0).values(calls_left=0))
    is_unsent = _A.state.in_(["pending", "approved"]) & _A.call_id.is_(None)
    of_runs = select(_A.id, _A.arguments).where(is_unsent, _A.step.is_not(None))
    unanswered = dict.fromkeys(["answered_at", "answered_via", "reason", "edited", "dialog_at"])
    anew = {"kind": "repeat", "state": "pending", "expires_at": expires_at, "was_shown": False}
    for row in connection.execute(of_runs).all():
        earlier = possible_call(json.loads(row.arguments), made_at).model_dump(mode="json")
        change = update(approvals).filter_by(id=row.id)
        connection.execute(change.values(**anew, **unanswered, earlier=json.dumps(earlier)))


def held_since(connection: Connection, user: str, chain: str) -> datetime | None:
    """Returns when the backup was made, if a saved tool in a chain of them is held."""
    tools = [link.rpartition("@")[0] for link in links(chain)]
    query = select(_A.earlier).where(_A.owner == user, _OPEN, _A.tool.in_(tools)).limit(1)
    earlier = connection.scalar(query)
    return EarlierCall.model_validate_json(earlier).at if earlier else None


def possible_call(arguments: JsonObject, made_at: datetime) -> EarlierCall:
    """Returns the call that may have gone out at some time after the backup."""
    return EarlierCall(id=uuid.uuid4().hex, arguments=arguments, state="restored", at=made_at)
