"""A job's run, told as a story."""

import contextlib
from typing import Any

from pydantic import BaseModel, Field

from runwright.errors import NotFound
from runwright.runs.records import RunDetail
from runwright.web.site import Visit


class StoryQuery(BaseModel):
    after: int = Field(0, ge=0, le=1_000_000_000)


async def story_of(visit: Visit, run: RunDetail) -> dict[str, Any]:
    """Gather the values for the template of a saved tool's run."""
    from runwright.saved.story import CALLS_AT_ONCE

    app, user, after = visit.app, visit.user, visit.query(StoryQuery).after
    story = await app.inspector.story(user, run.run_id, after)
    schedule = event = None
    with contextlib.suppress(NotFound):  # It may have been deleted.
        schedule = story.schedule_id and await app.schedules.get(user, story.schedule_id)
        event = story.event_id and await app.inspector.event(user, story.event_id)
    is_waiting = run.status == "waiting"
    return {
        "story": story,
        "after": after,
        "at_once": CALLS_AT_ONCE,
        "schedule": schedule,
        "event": event,
        "asked": await app.approvals.pending_ids(user, f"run:{run.run_id}") if is_waiting else [],
    }
