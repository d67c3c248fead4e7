"""When a cron expression ticks in a time zone.

Across daylight saving it does as Debian's cron does. A job at a fixed time runs once: right after
the gap if its time is skipped, and at the first of two if its time is repeated. A job whose minute
or hour begins with `*` follows the clock as it goes.
"""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from cronsim.cronsim import SYMBOLIC_DAYS, Field

from runwright.clock import now
from runwright.errors import InvalidInput
from runwright.saved.schedules.zones import zone_name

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
CYCLES = {
    Field.SECOND: range(60),
    Field.MINUTE: range(60),
    Field.HOUR: range(24),
    Field.DAY: range(1, 32),
    Field.MONTH: range(1, 13),
    Field.DOW: range(7),
}
RANGE = re.compile(r"(\w+)-(\w+)(?:/([1-9]\d*))?", re.ASCII)
WEEKDAY_NUMBER = re.compile(r"(?<![/#\d])\d+", re.ASCII)
# A start from which to list the values of a single field.
_BEFORE_A_DAY = datetime(2000, 1, 1, tzinfo=UTC) - timedelta(seconds=1)


@dataclass(frozen=True)
class Cron:
    expression: str
    timezone: str

    @classmethod
    def parse(cls, expression: str, timezone: str | None) -> Self:
        """Checks a new schedule's expression and zone. With no zone, it takes this machine's.

        A stored expression doesn't come through here, so stricter checks never stop a schedule.
        """
        text = " ".join(expression[:LONGEST_EXPRESSION].split())
        text = ALIASES.get(text.lower(), text)
        cron = cls(text.replace("?", "*"), zone_name(timezone))
        try:
            if len(expression) > LONGEST_EXPRESSION:
                raise CronSimError(f"It is longer than {LONGEST_EXPRESSION} characters")
            _refuse_other_dialects(text)
            CronSim(" ".join(cron._fields), now())
            _refuse_misleading_terms(text)
        except CronSimError as error:
            raise InvalidInput(f"Bad cron {expression[:80]!r}: {error}. {FORM}") from None
        if cron.next_after(now()) is None:
            raise InvalidInput(f"The cron {text[:80]!r} never comes round. {FORM}")
        return cron

    def ticks_after(self, moment: datetime) -> Iterator[datetime]:
        """Yield the ticks after a moment, in UTC.

        Seconds are added here, since cronsim follows daylight saving only without them.
        """
        moment, fields = moment.astimezone(UTC), self._fields[-5:]
        seconds, start = self._seconds(), self.local(moment - timedelta(minutes=1))
        follows_clock = fields[0].startswith("*") or fields[1].startswith("*")
        for minute in (_following_clock if follows_clock else CronSim)(" ".join(fields), start):
            for second in seconds:
                # Near a repeated hour, the minutes may begin before the moment.
                if (tick := minute.astimezone(UTC) + timedelta(seconds=second)) > moment:
                    yield (moment := tick)

    def next_after(self, moment: datetime) -> datetime | None:
        return next(self.ticks_after(moment), None)

    def last_until(self, moment: datetime, known: datetime) -> datetime:
        """Returns the last tick that is not after `moment`. `known` is any such tick."""
        span = timedelta(seconds=1)
        while True:
            start = max(moment - span, known)
            ticks = list(itertools.takewhile(lambda tick: tick <= moment, self.ticks_after(start)))
            if ticks or start == known:
                return max(ticks, default=known)
            span *= 2

    def local(self, moment: datetime) -> datetime:
        return moment.astimezone(ZoneInfo(self.timezone))

    @property
    def meaning(self) -> str:
        return CronSim(" ".join(self._fields), _BEFORE_A_DAY).explain()

    @property
    def ticks_per_day(self) -> int:
        """The number of ticks on a day that has any."""
        minute, hour = self._fields[-5:-3]
        minutes = _count_within(f"{minute} * * * *", timedelta(hours=1))
        return len(self._seconds()) * minutes * _count_within(f"0 {hour} * * *", timedelta(days=1))

    @property
    def _fields(self) -> list[str]:
        """The expression's fields, in terms that cronsim reads."""
        fields = self.expression.upper().split()
        if len(fields) not in (5, 6):
            return fields
        return [
            ",".join(_plain_term(kind, term) for term in terms.split(","))
            for kind, terms in _by_kind(fields)
        ]

    def _seconds(self) -> list[int]:
        fields = self._fields
        if len(fields) == 5:
            return [0]
        return [each.second for each in _within(f"{fields[0]} * * * * *", timedelta(minutes=1))]


def _following_clock(expression: str, start: datetime) -> Iterator[datetime]:
    """Each moment at which the zone's clock matches: twice in a repeated hour, never in a gap.

    Given a zone, cronsim loses ticks where clocks change at midnight or by part of an hour.
    """

    def readings(wall: datetime) -> list[datetime]:
        return [wall.replace(tzinfo=start.tzinfo, fold=fold).astimezone(UTC) for fold in (0, 1)]

    first, second = readings(start)
    repeats: deque[datetime] = deque()
    for wall in CronSim(expression, start.replace(tzinfo=None) - (second - first)):
        first, second = readings(wall)
        while repeats and repeats[0] < first:
            yield repeats.popleft()
        if first <= second:
            yield first
        if first < second:
            repeats.append(second)


def _by_kind(fields: list[str]) -> Iterator[tuple[Field, str]]:
    return zip(list(Field)[-len(fields) :], fields, strict=True)


def _plain_term(kind: Field, term: str) -> str:
    """Rewrite the terms that cronsim lacks: a wrapping range such as FRI-MON, and FRIL."""
    if kind is Field.DOW and term.endswith("L") and term[:-1] in SYMBOLIC_DAYS:
        return f"{kind.int(term[:-1])}L"
    if not (found := RANGE.fullmatch(term)):
        return term
    first, last, cycle = kind.int(found[1]), kind.int(found[2]), CYCLES[kind]
    # Months differ in length, so a step across the end of one has no single meaning.
    if first <= last or (kind is Field.DAY and found[3]):
        return term
    values = [*range(first, cycle.stop), *range(cycle.start, last + 1)]
    return ",".join(map(str, values[:: int(found[3] or 1)]))


def _refuse_other_dialects(text: str) -> None:
    """Refuses an expression of EventBridge or Quartz that would mean other times here.

    Both demand a `?` for one of the two day fields, count weekdays from 1 for Sunday, and may end
    with a year. EventBridge has no seconds.
    """
    fields = text.upper().removeprefix("CRON(").removesuffix(")").split()
    if "?" not in fields or len(fields) not in (5, 6, 7):
        return
    is_eventbridge = len(fields) < 7 and "?" in (fields[2], fields[4])
    has_seconds = len(fields) > 5 and not is_eventbridge
    second, minute, hour, day, month, weekday, *year = fields if has_seconds else ["0", *fields]
    if "?" not in (day, weekday) or not (year or WEEKDAY_NUMBER.search(weekday)):
        return

    def rewritten(sunday: int) -> str:
        days = WEEKDAY_NUMBER.sub(lambda n: SYMBOLIC_DAYS[(int(n[0]) - sunday) % 7], weekday)
        seconds = [second] if second.strip("0") else []
        return " ".join([*seconds, minute, hour, day, month, days]).replace("?", "*")

    dialect = "EventBridge" if is_eventbridge else "Quartz"
    message = f"The cron {text[:80]!r} is ambiguous. For what it means in {dialect}, write "
    message += f"{rewritten(1)!r}."
    if not year:
        message += f" If 1 stands for Monday, write {rewritten(0)!r}."
    elif year != ["*"]:
        message += " A schedule has no year: delete it when it is no longer wanted."
    raise InvalidInput(message)


def _refuse_misleading_terms(text: str) -> None:
    """Refuses terms that cronsim takes, but for other times than their writer would expect."""
    for kind, terms in _by_kind(text.upper().split()):
        for term in terms.split(","):
            start, _, step = term.partition("/")
            if "?" in term and kind not in (Field.DAY, Field.DOW):
                raise CronSimError("A ? stands only for the day of month or of week")
            if step and (start.startswith("L") or "/" in step):
                raise CronSimError(f"The step in {term} has no meaning")
            if step and int(step) > len(CYCLES[kind]):
                raise CronSimError(
                    f"The step in {term} is longer than its field, and a step starts anew each "
                    "time that the field does. List the times, in several schedules if need be"
                )
            if step and kind is Field.DOW and start.isalnum() and kind.parse(term) & {0, 7} == {7}:
                raise CronSimError(f"Crons differ on whether {term} has Sunday. List the days")


def _within(expression: str, span: timedelta) -> list[datetime]:
    times = CronSim(expression, _BEFORE_A_DAY)
    return list(itertools.takewhile(lambda each: each <= _BEFORE_A_DAY + span, times))


def _count_within(expression: str, span: timedelta) -> int:
    return len(_within(expression, span))
