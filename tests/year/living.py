"""Takes a machine through a plan, from one due time to the next, and judges what has arrived."""

import heapq
import itertools
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

from runwright.clock import now
from tests.year.jobs import JOBS
from tests.year.person import Person
from tests.year.plan import CALM, DAY, HOUR, START

LONG_JUMP = timedelta(minutes=10)
LATE = HOUR
"""Work that isn't done so long after it was due has failed, and the person must know by then."""


@dataclass
class Verdict:
    writes: int
    twice: list[str]
    """It has a write once for each arrival too many. One that nobody asked for is one too many."""
    lost: list[str]
    failures: list[str]
    untold: list[str]


class Life:
    def __init__(self, plan, clock, outside, machine):
        self.plan, self.outside, self.machine = plan, outside, machine
        self.person = outside.person = Person(plan, outside, machine)
        outside.machine = machine
        self._clock, self._agenda, self._order = clock, [], itertools.count()
        self._due = []
        """The items whose time has come, and that may not be done."""

    def live(self):
        self._clock.set(self.plan.begin)
        self._fill_agenda()
        if self.plan.has_upgrade:
            self.machine.install_old_release()
        last_trouble, end = None, self.plan.end + CALM
        while now() < end:
            while self._agenda and self._agenda[0][0] <= now():
                heapq.heappop(self._agenda)[2]()
            if self.person.visit_at and self.person.visit_at <= now():
                self.machine.settle()
                self.person.visit()
            coming = [self.machine.settle(), self.person.visit_at, end]
            due = min(filter(None, [*coming, self._agenda and self._agenda[0][0]]))
            # Telling takes real time, so the clock waits for it whenever the trouble has changed.
            if due > now() + LONG_JUMP and (trouble := self._trouble()) != last_trouble:
                last_trouble = trouble
                self._check_monitor()
            elif due > now():
                self._clock.set(due)
        return self._judge(self.plan.end)

    def _at(self, moment, action, *arguments):
        heapq.heappush(self._agenda, (moment, next(self._order), partial(action, *arguments)))

    def _fill_agenda(self):
        self._at(START, self.machine.install)
        # From here on, the job that began in 0.2.0 with `state` uses `each`.
        self._at(START + DAY, self._by_hand, self.person.save_version, "orders")
        for day in range(7, self.plan.days, 7):
            self._at(START + day * DAY, self._show_progress)
        for item in self.plan.items:
            self._at(item.due, self._due_now, item)
        for fault in self.plan.faults:
            self._at(fault.at, self._strike, fault)

    def _due_now(self, item):
        self._due.append(item)
        if item.job == "tickets":
            self._deliver(item)
            if item.amount % 10 == 0:  # The sender has missed the reply.
                self._at(now() + 2 * DAY, self._deliver, item)
        elif item.job == "sales":
            (self.machine.inbox / f"{item.id}.csv").write_text(str(item.amount))
            self.machine.note_files()

    def _deliver(self, item):
        if not self.machine.deliver(item.id, self.outside.as_json(item)):
            self._at(now() + HOUR / 2, self._deliver, item)

    def _by_hand(self, action, *arguments):
        """Does what takes a working machine, as soon as there is one."""
        if self.machine.is_on and not self.machine.is_impaired:
            action(*arguments)
        else:
            self._at(now() + HOUR, self._by_hand, action, *arguments)

    def _strike(self, fault):
        kind, outside, machine, end = fault.kind, self.outside, self.machine, fault.at + fault.lasts
        outside.struck[kind] += 1
        if kind.startswith(("outage", "rate limit")):
            outside.refusal = 429 if kind == "rate limit" else 503
            outside.is_chat_down = "chat" in kind
            self._at(end, vars(outside).update, {"refusal": None, "is_chat_down": False})
        if kind.endswith("expired key"):
            outside.expire_key()
        elif kind.startswith(("night", "three days off")):
            machine.turn_off(kind.partition(", ")[2] or "shut down")
            self._at(end, machine.turn_on)
        elif kind == "full disk":
            machine.disk.fill()
        elif kind == "database down":
            machine.set_database(False)
            self._at(end, machine.set_database, True)
        elif "version" in kind:
            self._by_hand(self.person.save_version, fault.item.job, "bug" in kind)
        elif "setting" in kind:
            self._by_hand(machine.change_settings, kind)
        elif kind == "bad item":
            outside.bad_items.add(fault.item.id)

    def _trouble(self):
        self._due = [x for x in self._due if not all(map(self.outside.log.get, x.things))]
        return {*self._due}, self.machine.is_on, self.machine.is_impaired

    def _check_monitor(self):
        """The alarm names no job, so it counts as telling only if no message could be sent."""
        began = now() + timedelta(minutes=1)
        self.machine.let_a_minute_pass()
        if self.outside.last_ping < began:
            is_mute = self.outside.is_chat_down or not self.machine.is_on
            self.person.learn("monitor" if is_mute else "something")

    def _show_progress(self):
        so_far = self._judge(now() - CALM)
        print(f"{now():%F}: twice {so_far.twice}, lost {so_far.lost}, untold {so_far.untold}")

    def _judge(self, until):
        log, allowed, lost, failed, writes = self.outside.log, set(), [], set(), 0
        for item in self.plan.items:
            is_tick = not JOBS[item.job].items_a_day
            for thing in item.things:
                times = log.get(thing)
                if not (is_tick and times and times[0] < item.due):
                    allowed.add(thing)
                if item.due <= until:
                    writes += 1
                    lost += [] if times else [thing]
                    # 0.2.0 can tell nobody, so its stretch counts only for repeats and losses.
                    if item.due > START and not (times and times[0] <= item.due + LATE):
                        failed.add((item.due, item.job))
        twice = [thing for thing, times in log.items() for _ in times[thing in allowed :]]
        names = {f"{job} at {due:%F %R}": (job, due, due + LATE) for due, job in sorted(failed)}
        untold = [name for name, span in names.items() if not self.person.knew(*span)]
        return Verdict(writes, twice, lost, list(names), untold)
