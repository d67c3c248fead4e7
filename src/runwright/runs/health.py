"""Checks what runs need in this process, and lists what is missing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sqlalchemy import false, update

from runwright.errors import Unavailable
from runwright.models.provider import NO_KEY
from runwright.runs.records import Health
from runwright.settings.runs import RunSettings
from runwright.store.artifacts import can_write_copies
from runwright.store.database import Database
from runwright.store.tables.runs import runs

if TYPE_CHECKING:
    from runwright.models.service import Models


async def check_health(
    settings: RunSettings, db: Database, models: Models, is_watching: bool
) -> Health:
    problems = [] if models.provider.configured else [NO_KEY]
    db_writable, change_nothing = True, update(runs).where(false()).values(depth=0)
    try:
        await db.write(lambda connection: connection.execute(change_nothing))
    except Unavailable as error:
        db_writable = False
        problems.append(str(error))
    reachable = models.smart_spawn is not None and await models.smart_spawn.is_reachable()
    if models.smart_spawn and not reachable:
        problems.append("SMART_SPAWN_API_URL doesn't answer, so models are picked locally.")
    if not (copies_writable := can_write_copies(settings.home)):
        problems.append("The home's artifacts folder can't be written. Check its disk.")
    if not settings.serve_runs:
        problems.append("This process serves no runs (RUNWRIGHT_SERVE_RUNS): they need a worker.")
    return Health(
        openrouter_configured=models.provider.configured,
        smart_spawn_api_reachable=reachable,
        db_writable=db_writable,
        artifact_storage_writable=db_writable and copies_writable,
        worker_alive=is_watching and settings.serve_runs,
        problems=problems,
    )
