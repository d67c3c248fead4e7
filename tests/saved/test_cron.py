"""Ticks across daylight saving, as Debian's cron has them."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runwright.saved.schedules.cron import Cron

SPRING, AUTUMN = "2027-03-27T12:00+01:00", "2027-10-30T12:00+02:00"


def ticks(expression, start, count, zone="Europe/Berlin"):
    """Each from the one before, as a schedule goes."""
    cron, moment, found = Cron.parse(expression, zone), datetime.fromisoformat(start), []
    for _ in range(count):
        moment = cron.next_after(moment)
        found.append(f"{cron.local(moment):%d %H:%M:%S%z}"[:-2])
    return found


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("0 9 * * *", SPRING, ["28 09:00:00+02", "29 09:00:00+02"]),
        ("30 2 * * *", SPRING, ["28 03:00:00+02", "29 02:30:00+02"]),
        ("30 2 * * *", AUTUMN, ["31 02:30:00+02", "01 02:30:00+01"]),
        ("15 30 2 * * *", AUTUMN, ["31 02:30:15+02", "01 02:30:15+01"]),
        ("0 * * * *", "2027-10-31T01:30+02:00", ["31 02:00:00+02", "31 02:00:00+01"]),
        ("0 * * * *", "2027-03-28T00:30+01:00", ["28 01:00:00+01", "28 03:00:00+02"]),
        ("*/40 * * * * *", SPRING, ["27 12:00:40+01", "27 12:01:00+01"]),
        (" 0\t9 ? * mon-FRI ", SPRING, ["29 09:00:00+02", "30 09:00:00+02"]),
        ("@Daily", SPRING, ["28 00:00:00+01", "29 00:00:00+02"]),
    ],
)
def test_ticks(expression, start, expected):
    assert ticks(expression, start, len(expected)) == expected


@settings(max_examples=40)
@given(
    st.sampled_from(["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Africa/Cairo"]),
    st.integers(0, 3) | st.just(23),
    st.sampled_from([0, 15, 30, 45]),
)
def test_a_daily_job_fires_once_on_each_day_of_a_year(zone, hour, minute):
    cron = Cron.parse(f"{minute} {hour} * * *", zone)
    found = [cron.next_after(datetime(2027, 1, 1, tzinfo=UTC))]
    for _ in range(365):
        found.append(cron.next_after(found[-1]))
    gaps = [later - earlier for earlier, later in itertools.pairwise(found)]
    assert timedelta(hours=23) <= min(gaps) and max(gaps) <= timedelta(hours=25)
    assert found[-1] - found[0] == timedelta(days=365)
