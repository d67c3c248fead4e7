"""Removes from an ended run what only a replay needed, since that may hold credentials."""

import json

from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from runwright.gate.redaction import Redactor, redact_approvals
from runwright.store.tables.approvals import approvals
from runwright.store.tables.runs import nodes, runs
from runwright.store.tables.tools import tool_calls

TOOL_RUN = "tool"

_RUN, _CALL = bindparam("run", type_=runs.c.id.type), tool_calls.c
_FACTS = select(
    *runs.c["kind", "spec", "data", "rights"],
    exists().where(_CALL.run_id == _RUN).label("has_calls"),
    exists().where(approvals.c.run_id == _RUN).label("has_approvals"),
).where(runs.c.id == _RUN)
_CHANGE_RUN = update(runs).where(runs.c.id == _RUN)
_CHANGE_CALL = update(tool_calls).where(_CALL.id == bindparam("call"))
_HAS_RESULT = (_CALL.run_id == _RUN, _CALL.result.is_not(None))
_DROP_RESULTS = update(tool_calls).where(*_HAS_RESULT).values(result=None)
_DROP_READS = _DROP_RESULTS.where(_CALL.read_only)
# SQLite doesn't reuse the room that a shortened row frees, so there the rows are written anew.
_KEPT = [column for column in _CALL if column.name != "result"]
_REWRITE = (
    insert(tool_calls)
    .prefix_with("OR REPLACE")
    .from_select(_KEPT, select(*_KEPT).where(*_HAS_RESULT))
)
_RESULTS = select(*_CALL["id", "detail", "result"]).where(*_HAS_RESULT)
_IN_FLIGHT = select(_CALL.id).where(_CALL.run_id == _RUN, _CALL.duration_ms.is_(None)).limit(1)
_ITS_NODES = nodes.c.run_id == _RUN
_DROP_STEPS = delete(nodes).where(_ITS_NODES, nodes.c.kind == "step")
# The id of a stored value of `once`, `spawn` or `each` has a digest and a count.
_DROP_VALUES = _DROP_STEPS.where(nodes.c.id.like(f"step:% {'_' * 32} %"))
_DROP_CHECKPOINTS = update(nodes).where(_ITS_NODES).values(result=None)
_SUCCEEDED = select(nodes.c.id).where(_ITS_NODES, nodes.c.status == "completed")


def scrub_run(connection: Connection, run_id: str, *, has_variables: bool) -> None:
    """Drops the run's stored results and `once` values, and redacts its approvals.

    A planner task can be continued, so it keeps its writes' results. Those of failed steps stay
    whole, because they answer a retry.

    The pruner scrubs the run again if a call is still in flight, or if this process may lack the
    values of the run's passed variables.
    """
    this = {"run": run_id}
    if (run := connection.execute(_FACTS, this).first()) is None:
        return
    is_final = has_variables and not (run.has_calls and connection.scalar(_IN_FLIGHT, this))
    redact, changes = _redactor(run.rights), {"is_scrubbed": is_final}
    if run.has_approvals:
        redact_approvals(connection, approvals.c.run_id == run_id, redact)
    if run.kind == TOOL_RUN:
        if run.has_calls:
            is_sqlite = connection.dialect.name == "sqlite"
            connection.execute(_REWRITE if is_sqlite else _DROP_RESULTS, this)
        connection.execute(_DROP_STEPS, this)
        connection.execute(_DROP_CHECKPOINTS, this)
        for name, value in (("spec", run.spec), ("data", run.data)):
            if "arguments" in value:
                changes[name] = value | {"arguments": redact(value["arguments"])}
    else:
        connection.execute(_DROP_VALUES, this)
    if run.kind != TOOL_RUN and run.has_calls:
        connection.execute(_DROP_READS, this)
        calls = connection.execute(_RESULTS, this).all()
        succeeded = set(connection.scalars(_SUCCEEDED, this) if calls else ())
        for call in (each for each in calls if json.loads(each.detail)["step"] in succeeded):
            result = json.dumps(redact.result(json.loads(call.result)))
            connection.execute(_CHANGE_CALL, {"call": call.id, "result": result})
    connection.execute(_CHANGE_RUN, this | changes)


def scrub_late(connection: Connection, run_id: str) -> None:
    """Scrubs a run that was canceled, or whose calls an earlier release stored unredacted."""
    run = connection.execute(select(runs).filter_by(id=run_id)).first()
    if run is None:
        return
    redact = _redactor(run.rights)
    for call in connection.execute(select(*_CALL["id", "detail"]).filter_by(run_id=run_id)).all():
        detail = json.loads(call.detail)
        shown = {name: redact(detail[name]) for name in ("arguments", "error")}
        if detail | shown != detail:
            connection.execute(
                _CHANGE_CALL, {"call": call.id, "detail": json.dumps(detail | shown)}
            )
    if run.kind == TOOL_RUN and run.data.get("failed_calls"):
        data = run.data | {"failed_calls": redact(run.data["failed_calls"])}
        connection.execute(_CHANGE_RUN, {"run": run_id, "data": data})
    scrub_run(connection, run_id, has_variables=True)
    connection.execute(_CHANGE_RUN, {"run": run_id, "is_scrubbed": True})


def _redactor(rights: dict[str, list[str]] | None) -> Redactor:
    return Redactor((rights or {}).get("pass_env", ()))
