"""Cron expressions against croniter, which reads them independently, and those that we refuse."""

import functools
import itertools
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from croniter import croniter
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from runwright import InvalidInput
from runwright.saved.schedules.cron import Cron

DAYS = ["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"]
MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
# Their clocks change at night, at midnight, by half an hour, by two hours, or at a quarter to.
ZONES = ["Europe/Berlin", "America/Los_Angeles", "America/Santiago", "America/Havana"]
ZONES += ["Africa/Cairo", "Australia/Lord_Howe", "Antarctica/Troll", "Pacific/Chatham"]
MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)


def field(low, high, names=(), steps_wrap=True):
    def spelled(number):
        return st.sampled_from([str(number), *names[number - low : number - low + 1]])

    @st.composite
    def term(draw):
        first, last = draw(st.lists(st.integers(low, high), min_size=2, max_size=2, unique=True))
        span = f"{draw(spelled(first))}-{draw(spelled(last))}"
        stepped = [f"{span}/{draw(st.integers(2, 5))}"] if first < last or steps_wrap else []
        return draw(st.sampled_from([draw(spelled(first)), span, *stepped]))

    steps = st.integers(2, high).map("*/{}".format)
    return st.just("*") | steps | st.lists(term(), min_size=1, max_size=3).map(",".join)


SIXTY, HOURS = field(0, 59), field(0, 23)
MONTH_DAYS = field(1, 28, steps_wrap=False) | st.just("L")
WEEKDAYS = field(0, 6, DAYS)


def reference(expression, start):
    times = croniter(expression, start, second_at_beginning=True, implement_cron_bug=True)
    return times.all_next(datetime)


@settings(max_examples=300)
@given(
    st.just("") | SIXTY,
    st.tuples(SIXTY, HOURS, MONTH_DAYS, field(1, 12, MONTHS), WEEKDAYS),
    st.datetimes(datetime(2027, 1, 1), datetime(2033, 1, 1)),  # noqa: DTZ001
    st.sampled_from(["UTC", "Asia/Tokyo", "Asia/Kathmandu", "Pacific/Kiritimati"]),
)
def test_ticks_are_croniters(seconds, fields, start, zone):
    expression, start = " ".join([seconds, *fields]).strip(), start.replace(tzinfo=ZoneInfo(zone))
    cron, moment = Cron.parse(expression, zone), start
    for expected in itertools.islice(reference(expression, start), 12):
        assert (moment := cron.next_after(moment)) == expected
    assert cron.meaning and cron.expression == expression


@functools.cache
def clock_changes(zone):
    days = [datetime(2027, 1, 1, tzinfo=UTC) + n * DAY for n in range(365)]
    offset = {day: day.astimezone(zone).utcoffset() for day in days}
    return [day for day, later in itertools.pairwise(days) if offset[day] != offset[later]]


@functools.cache
def minutes_of_two_days(start, zone):
    moments = [start + n * MINUTE for n in range(2 * 24 * 60)]
    return moments, [moment.astimezone(zone).replace(tzinfo=None) for moment in moments]


@pytest.mark.parametrize("zone", ZONES)
@settings(max_examples=12, phases=[Phase.explicit, Phase.generate])
@example("*/20", "1", "SUN")
@example("*/15", "2", "*")
@given(
    SIXTY, HOURS | st.sampled_from(["0", "1", "2", "3", "23"]), st.sampled_from(["*", "SUN", "FRI"])
)
def test_ticks_across_both_clock_changes(zone, minute, hour, weekday):
    """Croniter gives the times on the wall clock, and the documented rules place them."""
    expression, zone = f"{minute} {hour} * * {weekday}", ZoneInfo(zone)
    follows_clock = "*" in (minute[0], hour[0])
    cron = Cron.parse(expression, zone.key)
    spring, autumn = clock_changes(zone)
    for start in (spring - DAY / 2, autumn - DAY / 2):
        moments, walls = minutes_of_two_days(start, zone)
        due = set(itertools.takewhile(walls[-1].__ge__, reference(expression, walls[0])))
        expected, reached = [], walls[0]
        for moment, wall in zip(moments[1:], walls[1:], strict=True):
            passed = {reached + (n + 1) * MINUTE for n in range((wall - reached) // MINUTE)}
            if due & ({wall} if follows_clock else passed):
                expected.append(moment)
            reached = max(reached, wall)
        found = [start]
        while (tick := cron.next_after(found[-1])) <= moments[-1]:
            found.append(tick)
        assert found[1:] == expected


def days_of(expression):
    ticks = Cron.parse(expression, "UTC").ticks_after(datetime(2027, 3, 1, tzinfo=UTC) - MINUTE)
    return [tick.day for tick in itertools.islice(ticks, 4)]


@pytest.mark.parametrize(
    ("expression", "days"),
    [
        ("0 9 * * MON-SUN", [1, 2, 3, 4]),
        ("0 9 * * sat-sun", [6, 7, 13, 14]),
        ("0 9 * * FRI-MON", [1, 5, 6, 7]),
        ("0 9 * * 7-1", [1, 7, 8, 14]),
        ("0 9 * * 6-7", [6, 7, 13, 14]),
        ("0 9 30-2 * *", [1, 2, 30, 31]),
        ("0 9 * * FRIL", [26, 30, 28, 25]),
        ("0 0 9 ? * FRI#2", [12, 9, 14, 11]),
        ("0 0 9 * * ?", [1, 2, 3, 4]),
    ],
)
def test_days_from_monday_the_first_of_march(expression, days):
    assert days_of(expression) == days


@pytest.mark.parametrize(
    ("expression", "forms"),
    [
        ("0 12 * * ? *", ["0 12 * * *"]),
        ("cron(0/15 * * * ? *)", ["0/15 * * * *"]),
        ("0 18 ? * MON-FRI *", ["0 18 * * MON-FRI"]),
        ("0 8 1 * ? 2030", ["0 8 1 * *"]),
        ("15 10 ? * 6L *", ["15 10 * * FRIL"]),
        ("0 9 ? * 2-6", ["0 9 * * MON-FRI", "0 9 * * TUE-SAT"]),
        ("0 0 9 ? * 2-6", ["0 9 * * MON-FRI", "0 9 * * TUE-SAT"]),
        ("30 0 9 ? * 1,7", ["30 0 9 * * SUN,SAT", "30 0 9 * * MON,SUN"]),
        ("0 15 10 ? * 6#3", ["15 10 * * FRI#3", "15 10 * * SAT#3"]),
        ("0 0 12 * * ? *", ["0 12 * * *"]),
    ],
)
def test_another_dialect_is_refused_with_what_to_write(expression, forms):
    with pytest.raises(InvalidInput, match="ambiguous") as refusal:
        Cron.parse(expression, "UTC")
    assert re.findall(r"write '(.*?)'", str(refusal.value)) == forms
    assert all(Cron.parse(form, "UTC") for form in forms)


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("*/90 * * * *", "longer than its field"),
        ("0 */36 * * *", "longer than its field"),
        ("0 9 * * */14", "longer than its field"),
        ("0 9 * * MON/2", "whether MON/2 has Sunday"),
        ("0 9 L/2 * *", "no meaning"),
        ("? 9 * * *", "only for the day"),
        ("0 9 28-4/2 * *", "Bad day-of-month"),
    ],
)
def test_a_misleading_term_is_refused(expression, cause):
    with pytest.raises(InvalidInput, match=cause):
        Cron.parse(expression, "UTC")


@settings(max_examples=300)
@given(st.lists(st.from_regex(r"([*?,/#LW-]|\d|MON|JAN){1,4}", fullmatch=True) | st.just("*")))
def test_any_text_is_a_schedule_or_a_clear_refusal(fields):
    try:
        cron = Cron.parse(" ".join([*fields, *["*"] * (5 - len(fields))]), "UTC")
    except InvalidInput:
        return
    assert cron.meaning and cron.ticks_per_day
