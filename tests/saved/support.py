"""Short ways to save, call and schedule tools, for the user ada."""

import textwrap

from sqlalchemy import select

from runwright.saved.records import NewTool
from runwright.store.tables.saved import schedules
from tests.support.server import eventually

EVERY_SECOND = "* * * * * *"
YEARLY = "0 0 1 1 *"
ANNOUNCE = '''
from sandbox_py import state
from sandbox_py.servers import shop


async def main(text: str = "hi") -> int:
    """Post a numbered announcement."""
    state["count"] = state.get("count", 0) + 1
    await shop.post("#a", f"{text} {state['count']}")
    return state["count"]
'''


async def save(app, name, code, user="ada", by_model=False, **options):
    new = NewTool(name, textwrap.dedent(code), **options)
    return await app.saved.save(user, new, by_model=by_model)


async def call(app, name, /, user="ada", **arguments):
    return await app.tools.for_user(user).call("saved", name, arguments)


async def data(app, name, /, **arguments):
    result = await call(app, name, **arguments)
    assert result["successful"], result["error"]
    return result["data"]


async def run(app, name, /, **arguments):
    return await app.runs.wait_or_cancel("ada", await app.saved.start("ada", name, arguments))


async def ended_runs(app, name, count, user="ada"):
    """Oldest first, once there are at least that many."""

    async def probe():
        ended = [each for each in await app.saved.history(user, name) if each.finished_at]
        return len(ended) >= count and ended[::-1]

    return await eventually(probe)


async def fire(app, schedule_id, user="ada"):
    """Fires a schedule, and gives the run's result once the schedule has counted it."""
    run_id = await app.schedules.run_now(user, schedule_id)
    result = await app.runs.wait_or_cancel(user, run_id)
    uncounted = select(schedules.c.id).filter_by(last_run_id=run_id, last_run_counted=False)
    await eventually(lambda: app.db.read(lambda db: db.scalar(uncounted) is None))
    return result


async def settled(app, schedule, firings):
    """The schedule, once it has recorded that many firings. None may have begun beyond those."""

    async def probe():
        past = await app.saved.history("ada", schedule.tool, 1000, schedule.schedule_id)
        assert len(past) <= firings, past
        counted = select(schedules.c.last_run_counted).filter_by(
            id=schedule.schedule_id, last_run_id=past[0].run_id if past else None
        )
        return len(past) == firings and await app.db.read(lambda db: db.scalar(counted))

    await eventually(probe)
    return await app.schedules.get("ada", schedule.schedule_id)
