"""Takes in the deliveries of webhooks, and lets a person manage secrets and events."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

from sqlalchemy import Row, bindparam, select
from sqlalchemy.exc import IntegrityError

from runwright import tracing
from runwright.errors import Conflict, DatabaseDown, InvalidInput, NotFound, check_page_limit
from runwright.json_values import JsonObject
from runwright.saved.records import EventState, ScheduleEvent
from runwright.saved.schedules import events, webhooks
from runwright.saved.schedules.service import Schedules
from runwright.saved.schedules.ticks import LockedSchedule
from runwright.store.database import Database
from runwright.store.durability import sync_on_commit
from runwright.store.tables.saved import schedules

MAX_LISTED = 10_000
WARN_EVERY_SECONDS = 60

logger = logging.getLogger(__name__)

_HOOK = select(*schedules.c["id", "owner", "webhook", "secret"], events.IS_REFUSING).where(
    schedules.c.id == bindparam("schedule"), schedules.c.webhook.is_not(None)
)


@dataclass(frozen=True)
class VerifiedDelivery:
    user: str
    schedule_id: str
    verified: webhooks.Verified
    content: JsonObject
    follows_refusal: bool


class Triggers:
    def __init__(self, db: Database, schedules: Schedules) -> None:
        self._db = db
        self._schedules = schedules
        self._next_warning: dict[str, float] = {}

    async def verify(self, schedule_id: str, request: webhooks.HookRequest) -> VerifiedDelivery:
        """Raises `NotFound` for an unknown webhook, and `NotVerified` for a stranger's request."""
        if (hook := await self._hook(schedule_id)) is None:
            raise NotFound("There is no such webhook.")
        if hook.secret is None:
            raise webhooks.NotVerified("It has no secret: see `runwright schedules secret`.")
        verified = webhooks.VERIFIERS[hook.webhook](request, hook.secret)
        content = webhooks.as_event(request, verified, hook.secret)
        return VerifiedDelivery(hook.owner, hook.id, verified, content, hook.is_refusing)

    async def note_refusal(self, schedule_id: str, reason: str) -> None:
        """Opens an incident, which lasts until a good delivery. Further refusals store nothing."""
        if (hook := await self._hook(schedule_id)) is None:
            return
        if time.monotonic() >= self._next_warning.get(hook.id, 0):
            self._next_warning[hook.id] = time.monotonic() + WARN_EVERY_SECONDS
            logger.warning("The webhook %s refused a delivery. %s", hook.id, reason)
        if hook.secret and not hook.is_refusing:  # A missing secret is an incident already.
            with contextlib.suppress(IntegrityError):  # The schedule has just been deleted.
                await self._db.write(events.note_refusal, hook, reason)

    async def receive(self, given: VerifiedDelivery) -> JsonObject:
        """Stores a delivery unless it came before, and returns the reply once it is on disk."""
        delivery = given.verified.delivery

        def store(schedule: LockedSchedule) -> JsonObject:
            connection = schedule.connection
            sync_on_commit(connection)  # An earlier delivery may not be on disk yet either.
            if earlier := delivery and events.delivered(connection, given.schedule_id, delivery):
                return {"event_id": earlier, "duplicate": True}
            event_id = schedule.add_event(given.content, delivery)
            schedule.advance()
            return {"event_id": event_id, "duplicate": False}

        with tracing.span("webhook", {"runwright.schedule_id": given.schedule_id}, "SERVER"):
            reply = given.verified.handshake or await self._schedules.fire_with(
                given.user, given.schedule_id, store
            )
        if given.follows_refusal:
            with contextlib.suppress(DatabaseDown):  # The event is stored, so its reply must go.
                await self._db.write(events.end_refusal, given.schedule_id)
        return reply

    async def secret(self, user: str, schedule_id: str) -> str:
        """Returns a webhook's secret. It is for a person, never for a model."""
        found = await self._schedules.get(user, schedule_id, with_secret=True)
        if found.secret is None:
            raise InvalidInput(
                f"The schedule {found.schedule_id} has no secret. "
                + ("Give it one with --set or --new." if found.webhook else "It is no webhook.")
            )
        return found.secret

    async def set_secret(self, user: str, schedule_id: str, secret: str | None) -> str:
        """Replaces a webhook's secret by the one given, or else by a new one, and returns it."""

        def store(schedule: LockedSchedule) -> str:
            if schedule["webhook"] is None:
                raise InvalidInput(f"The schedule {schedule['id']} is no webhook.")
            schedule.changes["secret"] = new = webhooks.checked_secret(schedule["webhook"], secret)
            sync_on_commit(schedule.connection)
            return new

        return await self._schedules.change(user, schedule_id, store)

    async def events(
        self,
        user: str,
        schedule_id: str,
        state: EventState | None = None,
        limit: int = 50,
        before: int | None = None,
    ) -> list[ScheduleEvent]:
        """Lists a schedule's events, newest first. `before` is the number that ends an id."""
        check_page_limit(limit, MAX_LISTED)
        if state not in (None, *get_args(EventState)):
            raise InvalidInput(f"The state must be one of: {', '.join(get_args(EventState))}.")
        found = await self._schedules.get(user, schedule_id)
        return await self._db.read(events.latest, found.schedule_id, state, limit, before)

    async def replay(self, user: str, event_id: str, *, if_done: bool = True) -> ScheduleEvent:
        """Has an event handled again. A done one needs `if_done`, and sends its writes anew."""

        def replay(schedule: LockedSchedule, event_id: str) -> None:
            schedule.record_last_firing()
            if not if_done and events.find(schedule.connection, user, event_id).state == "done":
                raise Conflict("This event has been handled meanwhile, so nothing was sent again.")
            schedule.replay_event(event_id)

        return await self._change(user, event_id, replay)

    async def skip(self, user: str, event_id: str) -> ScheduleEvent:
        """Gives up an event that waits or has failed."""
        return await self._change(user, event_id, LockedSchedule.skip_event)

    async def _hook(self, schedule_id: str) -> Row[*tuple[Any, ...]] | None:
        return await self._db.read(lambda db: db.execute(_HOOK, {"schedule": schedule_id}).first())

    async def _change(
        self, user: str, event_id: str, change: Callable[[LockedSchedule, str], None]
    ) -> ScheduleEvent:
        event = await self._db.read(events.find, user, event_id)
        await self._schedules.change(user, event.schedule_id, lambda x: change(x, event.event_id))
        return await self._db.read(events.find, user, event_id)
