"""Opens and closes incidents, sends messages, pings the monitor, and reads answers from the phone.

Every process that serves runs does this. Any other does it from the moment that its own work asks
for approval or ends a firing, if it has an address to tell.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime, timedelta

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from runwright.alerts import channels, outbox, telling
from runwright.alerts.causes import SETTLING
from runwright.alerts.channels import AlertChannel, NotDelivered, notification
from runwright.alerts.courier import Courier
from runwright.alerts.incidents import Incidents
from runwright.alerts.notices import send_notice
from runwright.alerts.outage import StorageOutage
from runwright.alerts.phone import Phone
from runwright.alerts.records import Cause, ChannelTest
from runwright.clock import now, pause_until
from runwright.concurrency import FaultLog, TaskSet, alongside, wait_until_set
from runwright.errors import InvalidInput, RunwrightError, Unavailable
from runwright.gate.approvals.service import Approvals
from runwright.gate.redaction import Redactor
from runwright.sandbox.broker import Broker
from runwright.settings.alerts import AlertSettings
from runwright.store.database import Database
from runwright.store.notifications import INCIDENTS
from runwright.store.presence import Presence
from runwright.work import is_dry_run

EVERY = timedelta(seconds=20)
HEARTBEAT = timedelta(seconds=55)
"""With a check every 20 s, this makes one ping a minute."""
UPKEEP = timedelta(hours=1)
GATHERING = timedelta(seconds=0.3)
"""The pause after a change, in which calls that begin to wait together become one message."""
ANSWER_SECONDS = 30
CLOSE_SECONDS = 5

logger = logging.getLogger(__name__)


class Alerts:
    def __init__(
        self,
        settings: AlertSettings,
        site: str,
        db: Database,
        presence: Presence,
        incidents: Incidents,
        approvals: Callable[[], Approvals],
        redact: Redactor,
    ) -> None:
        """`site` is the address of the web page, for links."""
        self._settings = settings
        self._site = site
        self._db = db
        self._incidents = incidents
        self._approvals = approvals
        self._redact = redact
        self._courier = Courier(db, presence)
        self._tasks, self._pings = TaskSet(), TaskSet()
        self._is_started = self._is_serving = False
        self._channels: list[AlertChannel] = []
        self._removed: set[str] = set()
        """The ids of the channels that this process has lost, until the database knows that."""
        self._phone: Phone | None = None
        self._listener: asyncio.Task[None] | None = None
        self._last_upkeep: datetime | None = None
        self._logged: dict[tuple[str, str], str] = {}
        self._outage = StorageOutage(settings.home)
        self._ping_problem: str | None = None

    def start(self, *, is_serving: bool = False) -> None:
        """Starts to keep watch. Only a serving process logs incidents and pings the monitor."""
        self._is_serving |= is_serving
        if not self._is_started:
            self._is_started = True
            self._read_channels()
            self._tasks.start(self._repeat(self._check, INCIDENTS, asyncio.Event(), GATHERING))
            self._tasks.start(self._repeat(self._deliver, outbox.TOPIC, self._courier.turn_ended))

    async def test(self) -> list[ChannelTest]:
        """Sends a test message straight to each address."""
        self._read_channels()
        if not self._channels:
            raise InvalidInput(
                "There is no address to test. Give an Apprise URL with --notify, or store one with "
                "`runwright secrets set RUNWRIGHT_NOTIFY`."
            )
        text = "Messages about your jobs will arrive here."
        message = notification("info", "A test from runwright", text, "/")
        event = {"id": uuid.uuid4().hex, "event": "test", "user": self._settings.user}

        async def send(channel: AlertChannel) -> ChannelTest:
            try:
                is_webhook = channel.kind == "webhook"
                await channel.send(
                    event | {"text": "runwright: a test."} if is_webhook else message
                )
            except NotDelivered as error:
                return ChannelTest(name=channel.name, ok=False, problem=f"It {error}.")
            return ChannelTest(name=channel.name, ok=True)

        return await asyncio.gather(*map(send, self._channels))

    async def notify(self, broker: Broker, text: str) -> None:
        """Serves `job.notify`."""
        self._read_channels()
        if self._channels and not is_dry_run():
            self.start()
        is_operator = broker.user == self._settings.user
        has_url = is_operator and any(each.kind == "notify" for each in self._channels)
        await send_notice(self._db, self._register, broker, text, has_url=has_url)

    async def aclose(self) -> None:
        """Gives the last messages a moment to go out. The rest stay for the next process."""
        was_started, self._is_started = self._is_started, False
        await self._tasks.aclose()
        with contextlib.suppress(TimeoutError, RunwrightError, DBAPIError):
            async with asyncio.timeout(CLOSE_SECONDS):
                if was_started and self._channels and not self._outage.is_open:
                    if not self._is_serving:
                        await self._db.write(self._reconcile)
                    await self._courier.finish(self._channels)
        await self._courier.aclose()
        if was_started and (had := self._removed | self._ids) and not self._outage.is_open:
            with contextlib.suppress(RunwrightError, DBAPIError):
                await self._db.write(outbox.give_up, had)
        await self._pings.aclose()
        self._outage.close()

    def _read_channels(self) -> None:
        """Builds the channels from the settings and the home's secrets, as they are now."""
        settings, site = self._settings.with_secrets(), self._site
        found = channels.apprise_channels(settings, site)
        if url := settings.webhook_url:
            found.append(channels.webhook_channel(url.get_secret_value()))
        if url := settings.heartbeat_url:
            found.append(channels.heartbeat_channel(url.get_secret_value()))
        phone = None
        if url := settings.approve_via:
            services = (self._db, self._approvals, self._redact)
            phone = Phone(url.get_secret_value(), settings.user, site, *services)
            found.append(phone.channel)
        if [each.id for each in found] != [each.id for each in self._channels]:
            self._removed = self._removed | self._ids
            self._channels, self._phone, self._last_upkeep = found, phone, None
            self._listen(False)

    def _register(self, connection: Connection) -> None:
        """Stores that this process has its channels, so that messages are left for them."""
        own = [{"id": each.id, "kind": each.kind, "name": each.name} for each in self._channels]
        outbox.give_up(connection, self._removed)
        outbox.register(connection, self._settings.user, own)

    async def _repeat(
        self,
        job: Callable[[], Awaitable[datetime | None]],
        topic: str,
        changed: asyncio.Event,
        gathering: timedelta = timedelta(),
    ) -> None:
        """Does `job` when `topic` is notified or `changed` is set, and at the time it returns."""
        faults = FaultLog(logger)
        async with alongside(_note(self._db.changes(topic, every=UPKEEP.seconds), changed)):
            await changed.wait()
            while True:
                changed.clear()
                due = (began := now()) + EVERY
                with faults.catching("Can't keep watch"):
                    due = min(await job() or due, due)
                while began <= now() < due and not changed.is_set():  # The clock may be set back.
                    await wait_until_set(changed, pause_until(due, EVERY.seconds))
                if changed.is_set():
                    await asyncio.sleep(gathering.total_seconds())

    async def _check(self) -> datetime | None:
        """Reconciles the incidents. Returns when the next approval is ready to be told."""
        self._read_channels()
        began, removed = now(), self._removed
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._incidents.drop_dead_processes()
                causes, is_pings_turn = await self._db.write(self._reconcile)
        except (Unavailable, DBAPIError, TimeoutError) as error:
            self._last_upkeep = None
            hangs = isinstance(error, TimeoutError)
            await self._note_storage(
                Unavailable("The database doesn't answer.") if hangs else error
            )
            return None
        self._removed = self._removed - removed
        await self._note_storage(None)
        own = [each for each in causes if each.user == self._settings.user]
        self._listen(any(each.waiting for each in own))
        if self._is_serving:
            self._log(causes)
        # A job that waits for approval works as it should, and a first failure may pass. A
        # refused delivery may be a stranger's, who must not be able to set off the monitor.
        is_well = all(each.may_pass or each.kind in ("approval", "refused") for each in own)
        if is_pings_turn and is_well and not self._outage.is_open:
            self._pings.start(self._ping())
        settled = (row.created_at + SETTLING for each in causes for row in each.waiting)
        return min((each + GATHERING for each in settled if each > began), default=None)

    def _reconcile(self, connection: Connection) -> tuple[list[Cause], bool]:
        """Updates the stored incidents. Returns their causes, and whether to ping the monitor."""
        outbox.lock(connection)
        if self._last_upkeep is None or abs(now() - self._last_upkeep) > UPKEEP:
            self._register(connection)
            outbox.prune(connection)
            self._last_upkeep = now()
        elif self._removed or (self._ids and self._ids - outbox.in_use(connection)):
            self._register(connection)  # Another process that had ours may have given them up.
        causes = telling.reconcile(connection, self._incidents.finder.find(connection, None))
        monitor = self._monitor if self._is_serving else None
        return causes, bool(monitor and outbox.take_turn(connection, monitor.id, HEARTBEAT))

    async def _deliver(self) -> datetime | None:
        return await self._courier.start_due(self._channels, is_serving=self._is_serving)

    @property
    def _ids(self) -> set[str]:
        return {each.id for each in self._channels}

    @property
    def _monitor(self) -> AlertChannel | None:
        return next((each for each in self._channels if each.kind == "heartbeat"), None)

    async def _ping(self) -> None:
        try:
            if monitor := self._monitor:
                await monitor.send({})
            self._ping_problem = None
        except NotDelivered as error:
            if str(error) != self._ping_problem:
                logger.warning("--heartbeat-url %s.", error)
            self._ping_problem = str(error)

    def _listen(self, is_wanted: bool) -> None:
        """Stays connected to ntfy only while an approval waits."""
        if is_wanted and self._phone and (self._listener is None or self._listener.done()):
            self._listener = self._tasks.start(self._phone.listen())
        elif not is_wanted and self._listener:
            self._listener.cancel()
            self._listener = None

    def _log(self, causes: list[Cause]) -> None:
        """Logs each incident that opens or closes. Another user's gets only its title."""
        before = self._logged
        self._logged = {(each.user, each.subject): each.title for each in causes}
        for each in causes:
            if before.get((each.user, each.subject)) != each.title:
                level = logging.INFO if each.kind == "approval" else logging.WARNING
                more = f" {each.detail} {each.fix}" if each.user == self._settings.user else ""
                facts = {"user": each.user, "tool": each.job, "incident": each.kind}
                logger.log(level, "Incident: %s.%s", each.title, more, extra=facts)
        for key in before.keys() - self._logged.keys():
            logger.info("Incident closed: %s.", before[key], extra={"user": key[0]})

    async def _note_storage(self, error: Exception | None) -> None:
        listeners = [each for each in self._channels if each.kind == "notify"]
        await self._outage.note(self._incidents.storage_cause(error), listeners)


async def _note(changes: AsyncIterator[None], changed: asyncio.Event) -> None:
    async for _ in changes:
        changed.set()
