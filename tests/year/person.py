"""The person, who looks at the machine only after a message or the monitor's alarm."""

import json
import random
import re
from collections import Counter, defaultdict

from runwright.clock import now
from tests.year.jobs import JOBS
from tests.year.outside import THING
from tests.year.plan import HOUR

GOOD_NEWS = re.compile(r"works again|^No longer so|is closed|can store its work again")
QUESTION = re.compile(r"waits for approval|may or may not have sent")
BAD_SETTING = re.compile(r"setting|--deny-tools|--mount|--allow-host|--secret", re.IGNORECASE)
REMEMBERED = 25 * HOUR
"""A trouble counts as known for so long after its last message, unless its end is told first."""
AWAKE_HOURS = range(7, 21)


class Person:
    def __init__(self, plan, outside, machine):
        self.visit_at = None
        self.messages, self.questions = Counter(), Counter()
        self._outside, self._machine = outside, machine
        self._chance = random.Random(f"{plan.seed} person")
        self._wanted = {thing for item in plan.items for thing in item.things}
        self._forms = Counter()
        self._known = defaultdict(list)
        """By subject, the spans of time in which the person knew of a trouble."""

    def hear(self, title, text):
        self.messages[title] += 1
        is_list = title.startswith("News of")
        for line in text.splitlines() if is_list else [title]:
            headline = line.removeprefix("Reminder: ").replace("so: ", "so ").partition(": ")[0]
            subject = next((name for name in JOBS if name in headline.split()), None)
            subject = "storage" if "store its work" in headline else subject
            if GOOD_NEWS.search(headline):
                self.close(subject)
            elif subject:
                self.learn(f"{subject} asks" if QUESTION.search(headline) else subject)

    def learn(self, subject):
        self._known[subject].append([now(), now() + REMEMBERED])
        self._plan_visit()

    def close(self, subject):
        for span in self._known[subject]:
            span[1] = min(span[1], now())

    def knows_of(self, subject):
        return any(until > now() for _, until in self._known[subject])

    def knew(self, job, start, end):
        """Says whether the person knew at some time between these that the job was held up."""
        subjects = (job, f"{job} asks", "storage", "monitor")
        return any(a <= end and b > start for each in subjects for a, b in self._known[each])

    def save_version(self, name, has_bug=False):
        """Every version words its writes anew, except `job.notify`, whose new text is new."""
        self._forms[name] += 1
        self._machine.save(name, self._forms[name], has_bug)

    def visit(self):
        machine, self.visit_at = self._machine, None
        if machine.is_on and any("space" in words for _, words in machine.troubles()):
            machine.disk.free()
        if not machine.is_on or machine.is_impaired:
            self._plan_visit()
            return
        machine.settle()
        for job, words in machine.troubles():
            self._mend(job, words)
        machine.review(self._answer)
        for job in JOBS:
            self.close(f"{job} asks")

    def _plan_visit(self):
        at = now() + self._chance.uniform(1.1, 3) * HOUR
        while at.hour not in AWAKE_HOURS:
            at += HOUR
        self.visit_at = self.visit_at or at

    def _mend(self, job, words):
        """Does what the cause calls for. Any other, such as an outage, passes by itself."""
        if self._machine.is_impaired:
            self._plan_visit()
        elif "totl" in words:
            self.save_version(job)
        elif "KeyError" in words:
            self._outside.bad_items = {x for x in self._outside.bad_items if not x.startswith(job)}
            self._machine.try_again(job)
        elif "HTTP 401" in words:
            self._machine.store_key()
        elif BAD_SETTING.search(words):
            self._machine.change_settings()
            self._machine.try_again(job)

    def _answer(self, approvals, question):
        """Only an `outcome` or a `repeat` is looked up, so an approval guards against no repeat."""
        things = THING.findall(json.dumps(question.arguments))
        is_refund = question.tool == "refund"
        self.questions["refund" if is_refund and question.kind == "call" else question.kind] += 1
        if not self._wanted.issuperset(things) and is_refund:
            approvals.deny(question.id)
        elif question.kind == "call":
            approvals.approve(question.id, always=not is_refund)
        elif all(self._outside.log.get(thing) for thing in things):
            approvals.skip(question.id)
        else:
            approvals.approve(question.id)
