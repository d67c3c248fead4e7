"""Holds a new run against the limits, and makes its record."""

import uuid

from runwright.clock import now
from runwright.errors import InvalidInput, LimitExceeded
from runwright.models.chat import utf8_size
from runwright.models.prices import format_usd
from runwright.runs.engine.routing import RunRouter
from runwright.runs.records import NewRun, Run
from runwright.settings.runs import RunSettings
from runwright.unicode import without_surrogates
from runwright.work import current_rights


def check_task(settings: RunSettings, task: str) -> None:
    if not task.strip():
        raise InvalidInput("The task is empty. Say what you want done.")
    if utf8_size(task) > (limit := settings.task_limit):
        raise LimitExceeded(
            f"The task is larger than {limit.human_readable()} (RUNWRIGHT_TASK_LIMIT). "
            "Shorten or split it."
        )


def new_record(
    settings: RunSettings, router: RunRouter, user: str, new: NewRun, parent: Run | None = None
) -> Run:
    check_task(settings, new.task)
    ceiling = settings.max_usd_per_run
    max_usd = ceiling if new.max_usd is None else new.max_usd
    if not 0 <= max_usd <= ceiling:
        raise LimitExceeded(
            f"max_usd must be from 0 to {format_usd(ceiling)}, the ceiling that "
            "MAX_USD_PER_RUN sets."
        )
    return Run(
        id=uuid.uuid4().hex,
        owner=user,
        kind=new.kind,
        mode=new.mode or new.kind,
        status="queued",
        task=without_surrogates(new.task),
        spec=new.spec,
        data={},
        max_usd=max_usd,
        ancestors=[*parent.ancestors, parent.id] if parent else [],
        depth=parent.depth if parent else 0,
        resumable=new.resumable and (parent is None or parent.resumable),
        executor=None,
        attempt=0,
        seconds_left=new.timeout or settings.run_timeout_seconds,
        queue=router.own.queue,
        rights=new.rights or current_rights(router.rights),
        needs=new.needs,
        created_at=now(),
    ).traced()
