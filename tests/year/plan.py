"""What a seed has in store: each job's items, the writes that they call for, and the faults."""

import itertools
import random
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from tests.year.jobs import JOBS, OLD_BODIES

START = datetime(2027, 3, 26, 9, tzinfo=UTC)
"""Berlin's clocks go forward two days later, and a month ends within the week."""
DAY, HOUR = timedelta(days=1), timedelta(hours=1)
OLD_STRETCH = 2 * DAY
CALM = 1.5 * DAY
"""The time after the last day, with no new fault, in which late work may still be done."""
LEAD = timedelta(minutes=7)
FAULTS = [
    "outage",
    "expired key",
    "full disk",
    "version with a bug",
    "night, shut down",
    "setting denies a tool",
    "new version",
    "database down",
    "outage, and the chat is down",
    "bad item",
    "night, asleep",
    "setting drops the mount",
    "outage, and then an expired key",
    "harmless setting",
    "rate limit",
    "night, power cut",
    "setting drops the host",
    "three days off",
]
WRITE_FAULTS = [
    "kill after",
    "no reply before",
    "kill before",
    "no reply after",
    "503 before",
    "502 after",
    "kill after the reply",
    "full disk after",
]
"""These strike one write, before or after the upstream has taken it."""
CHANCE_A_DAY = 0.25
"""Of each of the two kinds. At first there is one of each every day, until all have occurred."""
ONLY_FOR = {
    "setting denies a tool": ("ledger", "invoices", "tickets", "shipping"),
    "setting drops the mount": ("sales",),
    "bad item": ("orders", "ledger", "digest", "shipping", "refunds", "stock"),
}


@dataclass(frozen=True)
class Item:
    job: str
    id: str
    at: datetime
    due: datetime
    amount: int

    @property
    def things(self):
        """Names its writes. A refund that the person will deny has none."""
        is_denied = self.job == "refunds" and self.amount % 5 == 0
        return [] if is_denied else [f"{self.id}-{step}" for step in JOBS[self.job].steps.split()]


@dataclass(frozen=True)
class Fault:
    kind: str
    at: datetime
    item: Item
    """The item whose turn comes next."""
    lasts: timedelta = 3 * HOUR


class Plan:
    def __init__(self, seed, days, *, has_upgrade=False):
        self.seed, self.days, self.has_upgrade = seed, days, has_upgrade
        self.begin, self.end = START - has_upgrade * OLD_STRETCH, START + days * DAY
        self.items, self.faults, self.write_faults = [], [], {}
        self._chance = random.Random(f"{seed} plan")
        for job in JOBS.values():
            self._add_items(job)

    def add_faults(self):
        for number, kind in self._deal(FAULTS):
            self._add_fault(kind, START + number * DAY)
        for number, kind in self._deal(WRITE_FAULTS):
            items = self._due_on(START + number * DAY, JOBS.keys() - {"stock"})
            if items:
                self.write_faults[self._chance.choice(self._pick(items).things)] = kind
        if self.has_upgrade:  # 0.2.0 is killed in its last firing, once some writes have gone out.
            last = JOBS["orders"].ticks(self.begin, START)[-1]
            self.add("orders", last - 2 * HOUR, last)
            self.write_faults[self.add("orders", last - HOUR, last).things[0]] = "kill after"
        return self

    def add(self, job, at, due):
        name = f"{job}-{at:%y%m%d%H%M%S}{len(self.items):05}"
        self.items.append(item := Item(job, name, at, due, self._chance.randint(1, 99)))
        return item

    def of(self, job):
        return sorted((item for item in self.items if item.job == job), key=lambda item: item.at)

    def _add_items(self, job):
        start, horizon = self.begin if job.name in OLD_BODIES else START, self.end + CALM
        ticks = job.cron and job.ticks(start, horizon + 40 * DAY)
        if not job.items_a_day:
            for tick in ticks:
                self.items.append(Item(job.name, job.id_at(tick), tick, tick, 1))
            return
        at = start + HOUR  # Even a short run has an item of each job.
        while at < horizon:
            due = next(tick for tick in ticks if tick > at) if ticks else at
            together = self._chance.randint(1, 3) if job.name == "sales" else 1
            for _ in range(together):
                self.add(job.name, at, due)
            at += together * self._chance.expovariate(job.items_a_day) * DAY

    def _deal(self, kinds):
        """Yields days with their faults: first each kind in order, and then in shuffled rounds."""
        rounds = (self._chance.sample(kinds, len(kinds)) for _ in itertools.count())
        deck = itertools.chain(kinds, itertools.chain.from_iterable(rounds))
        for number in range(self.days):
            if number < len(kinds) or self._chance.random() < CHANCE_A_DAY:
                yield number, next(deck)

    def _due_on(self, day, jobs):
        due = (x for x in self.items if day + 2 * LEAD < x.due < day + DAY)
        return [item for item in due if item.job in jobs and item.things]

    def _pick(self, items):
        """Favours the jobs that seldom have work, so that every job meets every kind of fault."""
        weights = [1 / len(self.of(item.job)) for item in items]
        return self._chance.choices(items, weights)[0]

    def _add_fault(self, kind, day):
        if any(each.at + each.lasts > day + 6 * HOUR for each in self.faults):
            return  # The machine is off.
        if kind == "setting drops the mount":
            self.add("sales", day + 3 * HOUR, day + 3 * HOUR)
        if not (items := self._due_on(day, ONLY_FOR.get(kind, JOBS))):
            return
        item = self._pick(items)
        at, lasts = item.due - LEAD, self._chance.uniform(1.5, 5) * HOUR
        if kind.startswith("night"):
            at, lasts = day + 12 * HOUR, 10 * HOUR
        elif kind == "three days off":
            at, lasts = day + 8 * HOUR, 3 * DAY - 7 * HOUR
            # A timer's missed ticks become one firing, so only the last morning is owed.
            missed = [each for each in self.of("morning") if at < each.due < at + lasts]
            self.items = [each for each in self.items if each not in missed[:-1]]
        if at + lasts < self.end + DAY / 2:
            self.faults.append(Fault(kind, at, item, lasts))
