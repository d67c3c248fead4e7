"""Keeps track of the questions with which planner tasks end, and of the tasks that answer them."""

from sqlalchemy import Connection, select, update

from runwright.runs.records import QuestionState, Run
from runwright.store.tables.runs import runs

NEEDS_INPUT = "needs_input"
"""The error code of a task that ends with a question. Its status is `failed`."""
EARLIER_TITLE_LENGTH = 200


def close(connection: Connection, user: str, run_id: str, state: QuestionState) -> None:
    """Records what became of a run's question, unless it has none or that was answered."""
    asked = (runs.c.id == run_id, runs.c.owner == user, runs.c.question != "answered")
    connection.execute(update(runs).where(*asked).values(question=state))


def take_up(connection: Connection, run: Run) -> tuple[str, str]:
    """Marks the question that a new run answers. Returns the run's title and its searched text.

    A run that continues a task is known by that task, since a reply says little alone.
    """
    if not (chain := run.spec.get("continues")):
        return run.task, run.task
    close(connection, run.user, chain[-1], "answered")
    first = connection.scalar(select(runs.c.task).where(runs.c.id == chain[0])) or ""
    return f"{first[:EARLIER_TITLE_LENGTH]} → {run.task}", f"{first} {run.task}"
