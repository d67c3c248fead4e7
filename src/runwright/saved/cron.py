"""When a cron expression ticks in a time zone.

Across daylight saving it does as Debian's cron does. A job at a fixed time runs once: right after
the gap if its time is skipped, and at the first of two if its time is repeated. A job whose minute
or hour begins with `*` follows the clock as it goes.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from runwright.errors import InvalidInput
from runwright.store.schema import now
from runwright.tools.server import suggestion

LONGEST_EXPRESSION = 500
ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
FORM = (
    "Give minute, hour, day of month, month and day of week, or six fields with seconds first. "
    "'0 9 * * MON-FRI' is 9:00 on weekdays."
)
# For going through the values of single fields.
_BEFORE_A_DAY = datetime(2000, 1, 1, tzinfo=UTC) - timedelta(seconds=1)


@dataclass(frozen=True)
class Cron:
    expression: str
    timezone: str

    @classmethod
    def parse(cls, expression: str, timezone: str | None) -> Self:
        """With no time zone, this machine's."""
        text = " ".join(expression[:LONGEST_EXPRESSION].split()).replace("?", "*")
        cron = cls(ALIASES.get(text.lower(), text), _zone_name(timezone))
        try:
            if len(expression) > LONGEST_EXPRESSION:
                raise CronSimError(f"It is longer than {LONGEST_EXPRESSION} characters")
            CronSim(cron.expression, now())
        except CronSimError as error:
            raise InvalidInput(f"Bad cron {expression[:80]!r}: {error}. {FORM}") from None
        if cron.next_after(now()) is None:
            raise InvalidInput(f"The cron {text[:80]!r} never comes round. {FORM}")
        return cron

    def ticks_after(self, moment: datetime) -> Iterator[datetime]:
        """In UTC. Seconds are added here: cronsim follows daylight saving only without them."""
        moment, fields = moment.astimezone(UTC), self.expression.split()
        seconds = self._seconds()
        start = (moment - timedelta(minutes=1)).astimezone(ZoneInfo(self.timezone))
        for minute in CronSim(" ".join(fields[-5:]), start):
            for second in seconds:
                # In a repeated hour, cronsim may give a time of its first round.
                if (tick := minute.astimezone(UTC) + timedelta(seconds=second)) > moment:
                    yield (moment := tick)

    def next_after(self, moment: datetime) -> datetime | None:
        return next(self.ticks_after(moment), None)

    def local(self, moment: datetime) -> datetime:
        return moment.astimezone(ZoneInfo(self.timezone))

    @property
    def meaning(self) -> str:
        return CronSim(self.expression, _BEFORE_A_DAY).explain()

    @property
    def ticks_per_day(self) -> int:
        """On a day on which it ticks."""
        minute, hour = self.expression.split()[-5:-3]
        minutes = _count_within(f"{minute} * * * *", timedelta(hours=1))
        return len(self._seconds()) * minutes * _count_within(f"0 {hour} * * *", timedelta(days=1))

    def _seconds(self) -> list[int]:
        fields = self.expression.split()
        if len(fields) == 5:
            return [0]
        return [each.second for each in _within(f"{fields[0]} * * * * *", timedelta(minutes=1))]


def _within(expression: str, span: timedelta) -> list[datetime]:
    times = CronSim(expression, _BEFORE_A_DAY)
    return list(itertools.takewhile(lambda each: each <= _BEFORE_A_DAY + span, times))


def _count_within(expression: str, span: timedelta) -> int:
    return len(_within(expression, span))


def _zone_name(given: str | None) -> str:
    name = (given or "").strip() or _local_zone_name()
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        known = sorted(available_timezones())
    wanted = name.lower().replace(" ", "_")
    if alike := [each for each in known if each.lower() == wanted]:
        return alike[0]
    cities = [each for each in known if each.lower().endswith(f"/{wanted}")]
    hint = f" Did you mean {cities[0]!r}?" if cities else suggestion(name, known)
    raise InvalidInput(
        f"There is no time zone {name[:80]!r}.{hint} Give a name such as Europe/Berlin or UTC."
    )


def _local_zone_name() -> str:
    from tzlocal import get_localzone_name

    try:
        return get_localzone_name() or "UTC"
    except (LookupError, ValueError):
        raise InvalidInput(
            "This machine's time zone has no name. Give a timezone, such as Europe/Berlin."
        ) from None
