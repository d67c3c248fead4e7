"""A planner task's replies and steps become checkpoints in `nodes`."""

import json
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

TASKS = sa.text("SELECT DISTINCT run_id, owner FROM planner_steps")
STEPS = sa.text("SELECT record FROM planner_steps WHERE run_id = :run ORDER BY position")
SET_RESULT = sa.text("UPDATE nodes SET result = :result WHERE run_id = :run AND id = :id")
INSERT_REPLY = sa.text(
    "INSERT INTO nodes (run_id, id, owner, position, kind, title, depends_on, status, finished_at,"
    " detail, result) VALUES (:run, :id, :owner, 0, 'step', '', '[]', 'completed', :now, '{}',"
    " :result)"
).bindparams(sa.bindparam("now", type_=sa.DateTime))


def upgrade() -> None:
    connection = op.get_bind()
    now = datetime.now(UTC).replace(tzinfo=None)
    for run, owner in connection.execute(TASKS).all():
        records = connection.scalars(STEPS, {"run": run})
        steps = [json.loads(bytes(each).decode(errors="surrogatepass")) for each in records]
        for step in steps:
            if step["status"] not in ("queued", "running"):
                result = json.dumps(step).encode()
                connection.execute(SET_RESULT, {"run": run, "id": step["id"], "result": result})
        for number, of_reply in groupby(steps, key=lambda step: step["number"]):
            result = json.dumps(_turn(list(of_reply))).encode()
            reply = {"run": run, "id": f"step:reply {number}", "owner": owner, "result": result}
            connection.execute(INSERT_REPLY, reply | {"now": now})
    op.drop_table("planner_steps")
    op.drop_table("planner_calls")  # The journal has them.


def _turn(steps: list[dict[str, Any]]) -> dict[str, Any]:
    """The reply itself was not stored, so it is written anew from its steps."""
    message = {"role": "assistant", "content": steps[0]["reasoning"] or None}
    if not message["content"] or any(step["function"] for step in steps):
        message["tool_calls"] = [
            {
                "id": step["id"],
                "type": "function",
                "function": {
                    "name": step["function"] or "invalid",
                    "arguments": json.dumps(step["command"]),
                },
            }
            for step in steps
        ]
    return {"message": message, "steps": steps}
