"""Ten jobs live a year on the settable clock, and the upstream's own log says what has arrived.

`YEAR_DAYS` sets the number of days, and `YEAR_SEED` the items and faults. A seed doesn't fix the
instruction at which a kill lands. From 14 days on, 0.2.0 runs the first two jobs before the year
begins, which needs this repository's history. Give `-s` to see the figures.
"""

import contextlib
import os
import time

import pytest

from tests.support.postgres import own_postgres, postgres_programs
from tests.year.disk import small_disk
from tests.year.living import Life
from tests.year.outside import Outside
from tests.year.plan import HOUR, LEAD, START, Fault, Plan
from tests.year.service import Service
from tests.year.timer import Timer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

DAYS = int(os.environ.get("YEAR_DAYS", 365))
SEED = os.environ.get("YEAR_SEED", "0")


@pytest.fixture
def live(tmp_path, clock):
    """Gives a function that takes a plan through one kind of machine, and returns the verdict."""

    def run(plan, kind, alteration=None):
        began = time.monotonic()
        with contextlib.ExitStack() as stack:
            disk = stack.enter_context(small_disk(tmp_path / "disk"))
            outside = stack.enter_context(Outside(plan))
            if kind == "scripts":
                machine = Timer(tmp_path, disk, outside, clock, plan)
            else:
                postgres = stack.enter_context(own_postgres()) if kind == "postgres" else None
                machine = Service(tmp_path, disk, outside, clock, postgres, alteration)
                stack.callback(machine.set_database, True)
            stack.callback(machine.close)
            life = Life(plan, clock, outside, machine)
            verdict = life.live()
        report(f"{alteration or kind}, in {time.monotonic() - began:.0f} s", life, verdict)
        return verdict

    return run


def report(title, life, verdict):
    person = life.person
    print(f"\n{life.plan.days} days with the seed {life.plan.seed}: {title}")
    print(f"Faults: {life.outside.struck.total()}, {dict(life.outside.struck)}")
    print(f"Writes due: {verdict.writes}. Failures: {len(verdict.failures)}")
    for name in ("twice", "lost", "untold"):
        print(f"{name.title()}: {len(found := getattr(verdict, name))} {found[:10]}")
    print(f"Questions: {person.questions.total()}, {dict(person.questions)}")
    print(f"Messages: {person.messages.total()}")


def the_plan():
    return Plan(SEED, DAYS, has_upgrade=DAYS >= 14).add_faults()


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_nothing_is_done_twice_lost_or_left_untold(live, database):
    if database == "postgres" and not postgres_programs():
        pytest.skip("Postgres isn't installed")
    verdict = live(the_plan(), database)
    assert (verdict.twice, verdict.lost, verdict.untold) == ([], [], [])
    assert verdict.failures


def test_plain_scripts_repeat_the_writes_that_got_no_reply(live):
    assert live(the_plan(), "scripts").twice


@pytest.mark.parametrize(
    ("alteration", "figure"), [("without_carried_writes", "twice"), ("without_incidents", "untold")]
)
def test_the_judge_notices_what_is_switched_off(live, alteration, figure):
    plan = Plan(SEED, 0)
    plan.end = START + 10 * HOUR  # By then the first ticket's writes have been allowed for good.
    ticket = plan.add("tickets", plan.end, plan.end)
    plan.faults = [Fault("version with a bug", ticket.due - LEAD, ticket)]
    assert getattr(live(plan, "sqlite", alteration), figure)
