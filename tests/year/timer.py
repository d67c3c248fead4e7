"""The machine that runs the jobs as plain scripts, under a timer that is as good as systemd's.

A missed tick fires once at the next start, and a failed script is tried again each hour. Every
failure is sent to the chat, and the monitor is pinged only while no script has failed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from runwright.clock import now
from tests.year.jobs import JOBS, OLD_BODIES
from tests.year.plan import CALM, HOUR, ONLY_FOR, START

SCRIPTS = str(Path(__file__).with_name("scripts.py"))


class Timer:
    is_impaired = False

    def __init__(self, folder, disk, outside, clock, plan):
        self.disk, self.inbox, self.is_on = disk, folder / "in", True
        self._outside, self._clock, self._process = outside, clock, None
        self._ticks = {
            name: job.ticks(plan.begin if name in OLD_BODIES else START, plan.end + CALM)
            for name, job in JOBS.items()
            if job.cron
        }
        self._owed, self._failed = {}, {}
        """By job, the time of its next try with the tick that this is for, and its last error."""
        self._settings = {"shop": outside.url.removeprefix("http://"), "key": outside.key}
        self._settings |= {"inbox": str(self.inbox), "barred": [], "with_bug": []}
        self.inbox.mkdir()
        (disk.folder / "spool").mkdir()

    def _do_nothing(self, *_):
        """A script has no release to install, no database, and no questions."""

    close = install_old_release = install = set_database = review = _do_nothing

    def kill(self):
        self._process.kill()

    def turn_off(self, _how):
        self.is_on = False

    def turn_on(self):
        self.is_on = True

    def settle(self):
        if not self.is_on:
            return None
        for name, ticks in self._ticks.items():
            if ticks and ticks[0] <= now():
                self._owed[name] = (now(), max(each for each in ticks if each <= now()))
                ticks[:] = [each for each in ticks if each > now()]
        for name, (due, tick) in list(self._owed.items()):
            if due <= now():
                self._run(name, tick)
        coming = [ticks[0] for ticks in self._ticks.values() if ticks]
        return min([*coming, *(due for due, _ in self._owed.values())], default=None)

    def let_a_minute_pass(self):
        self._clock.advance(minutes=1)
        if self.is_on and not self._failed:
            self._outside.take_ping()

    def deliver(self, name, ticket):
        """Stands for a small web server that spools each delivery under its id."""
        if not self.is_on:
            return False
        try:
            (draft := self.disk.folder / "spool" / "draft").write_text(json.dumps(ticket))
            draft.replace(draft.with_name(f"{name}.json"))
        except OSError as error:
            self._tell("tickets fails", repr(error))
            self._failed["tickets"] = repr(error)
            return False
        self._owed["tickets"] = (now(), now())
        return True

    def note_files(self):
        self._owed["sales"] = (now(), now())

    def save(self, name, _form, has_bug):
        self._settings["with_bug"] = [*{*self._settings["with_bug"]} - {name}, *[name] * has_bug]
        self.try_again(name)

    def change_settings(self, kind=None):
        is_harmful = kind and kind.startswith("setting")
        self._settings["barred"] = list(ONLY_FOR.get(kind, JOBS)) if is_harmful else []

    def store_key(self):
        self._settings["key"] = self._outside.key

    def troubles(self):
        return list(self._failed.items())

    def try_again(self, name):
        if name in self._owed:
            self._owed[name] = (now(), self._owed[name][1])

    def _run(self, name, tick):
        command = [sys.executable, SCRIPTS, self.disk.folder, name, tick.isoformat()]
        env = os.environ | {"SETTINGS": json.dumps(self._settings)}
        self._process = subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)
        error = self._process.communicate()[1].strip().rpartition("\n")[2]
        if self._process.returncode:
            self._owed[name], self._failed[name] = (now() + HOUR, tick), error
            self._tell(f"{name} fails", error)
        else:
            del self._owed[name]
            if self._failed.pop(name, None) is not None:
                self._tell(f"{name} works again", "")

    def _tell(self, title, text):
        if not self._outside.is_chat_down:
            self._outside.take_message({"title": title, "message": text})
