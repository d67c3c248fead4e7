"""The machine that runs the jobs with runwright.

It reads the database only to learn when the clock may jump, and where to. The person uses the
Python API, and the judge sees nothing of this machine.
"""

import contextlib
import hashlib
import hmac
import json
import signal
import subprocess
import sys
import time
import urllib.request
from datetime import timedelta
from pathlib import Path

import tomlkit
from sqlalchemy import create_engine, func, select

from runwright import Runwright
from runwright.cli.service.record import running_service
from runwright.clock import now
from runwright.errors import Conflict
from runwright.store.tables.alerts import channels, incidents, outbox
from runwright.store.tables.approvals import approvals
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import schedules, watched_files
from tests.support.server import PATIENCE_SECONDS, RUNWRIGHT, environment
from tests.tools.support import write_config
from tests.year.jobs import JOBS, OLD_BODIES, STICKER, source_of

HERE = Path(__file__).parent
OLD_RELEASE = "29b8b4d"
ALTERED = [sys.executable, str(HERE / "altered.py")]
MINUTE = timedelta(minutes=1)
POLL_SECONDS = 0.01
IMPAIRED_SECONDS = 0.5
"""How long to wait for work that a full disk or a dead database may hold up for good."""
TRIES_UNTIL_UNDELIVERED = 10

_S = schedules.c
_ASKS = select(approvals).where(approvals.c.run_id == runs.c.id, approvals.c.state == "pending")
_WITH_RUN = schedules.outerjoin(runs, runs.c.id == _S.last_run_id)
_SCHEDULES = select(
    *_S["tool", "due_at", "last_run_counted"],
    *runs.c["status", "waiting_for"],
    _ASKS.where(approvals.c.kind != "outcome").exists().label("asks"),
).select_from(_WITH_RUN)
_OLD_SCHEDULES = select(_S.next_run, runs.c.status).select_from(_WITH_RUN)
_UNSENT = select(outbox).where(outbox.c.channel == channels.c.id, ~outbox.c.is_sent)
_CHANNELS_WITH_WORK = select(channels.c.due_at, channels.c.failures).where(_UNSENT.exists())
_NEXT_PING = select(channels.c.due_at).where(channels.c.kind == "heartbeat")
_OPEN = select(incidents.c.id).where(
    incidents.c.closed_at.is_(None), incidents.c.kind != "approval"
)
_UNSERVED = _OPEN.where(incidents.c.kind == "unserved", incidents.c.told_at.is_(None))
_REPORTED = select(func.count()).select_from(watched_files)


class Service:
    def __init__(self, folder, disk, outside, clock, postgres=None, alteration=None):
        self.disk, self.inbox, self.is_on, self.is_database_down = disk, folder / "in", True, False
        self.starts = 0
        self._folder, self._home = folder, disk.folder / "home"
        self._outside, self._clock, self._postgres = outside, clock, postgres
        self._command = [*ALTERED, alteration] if alteration else RUNWRIGHT
        self._process, self._is_old, self._is_up, self._is_asleep = None, False, False, False
        self._due, self._hook, self._has_new_files = [], None, False
        self._log = (folder / "service.log").open("a")
        self._url = postgres and postgres.url
        sqlite = f"sqlite:///{self._home}/runwright.db"
        url = self._url.replace("postgresql", "postgresql+psycopg") if postgres else sqlite
        self._engine = create_engine(url, isolation_level="AUTOCOMMIT")
        self.inbox.mkdir()
        self._home.mkdir()
        desk = {"command": sys.executable, "args": [str(HERE / "desk.py"), outside.url]}
        write_config(self._home, desk=desk | {"env": {"KEY": "${SHOP_KEY}"}})
        self._usual = {"port": 0, "tool_search": "keyword", "mount": [str(self.inbox)]}
        self._usual["secret"] = [f"SHOP_KEY@{outside.url.removeprefix('http://')}"]
        self._write_settings({})

    def close(self):
        if self._process:
            self.kill()
            self._process.wait()
        self._engine.dispose()
        self._log.close()

    def install_old_release(self):
        """Starts 0.2.0's worker, from this repository's history, with the jobs that it can run."""
        archive = ["git", "-C", HERE.parents[1], "archive", OLD_RELEASE, "src"]
        unpack = ["tar", "-x", "-C", self._folder]
        subprocess.run(unpack, input=subprocess.check_output(archive), check=True)
        variables = {"PYTHONPATH": str(self._folder / "src"), "SHOP_KEY": self._outside.key}
        self._is_old = True
        self._process = subprocess.Popen(
            [*ALTERED, "old_release", "worker"],
            env=environment(self._home, variables, database_url=self._url),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )
        with self._process.stdin as given, self._process.stdout as said:
            jobs = [
                (name, *source_of(body, self._outside.url), JOBS[name].cron, JOBS[name].zone)
                for name, body in OLD_BODIES.items()
            ]
            given.write(json.dumps(jobs).encode())
            given.close()
            assert said.readline() == b"ready\n", self._diagnosis()

    def install(self):
        """Sets up today's release, and the jobs that the home doesn't have yet."""
        if had_jobs := self._is_old:
            self.turn_off("power cut")
        self._is_old, url = False, self._outside.url
        with self._client() as client:
            client.secrets.set("SHOP_KEY", self._outside.key)
            client.secrets.set("RUNWRIGHT_NOTIFY", f"{url.replace('http', 'json')}/chat")
            client.secrets.set("RUNWRIGHT_HEARTBEAT_URL", f"{url}/ping")
            self._save(client, "sticker", STICKER)
            for job in JOBS.values():
                if not (had_jobs and job.name in OLD_BODIES):
                    self._save(client, job.name, OLD_BODIES.get(job.name, job.body))
                    events = {"tickets": {"webhook": "github"}, "sales": {"watch": self.inbox}}
                    when = events.get(job.name, {"cron": job.cron})
                    made = client.schedules.create(job.name, **when, timezone=job.zone)
                    self._hook = made if made.webhook else self._hook
        self.turn_on()

    def kill(self):
        self._process.kill()

    def turn_off(self, how):
        self.is_on, self._is_asleep = False, how == "asleep"
        signals = {"asleep": signal.SIGSTOP, "shut down": signal.SIGTERM}
        self._process.send_signal(signals.get(how, signal.SIGKILL))
        if not self._is_asleep:
            self._process.wait(PATIENCE_SECONDS)

    def turn_on(self):
        if self._is_asleep:
            self._process.send_signal(signal.SIGCONT)
        self.is_on, self._is_asleep = True, False

    def set_database(self, is_up):
        if self._postgres and self.is_database_down == is_up:
            self.is_database_down = not is_up
            self._engine.dispose()
            self._postgres.start() if is_up else self._postgres.crash()

    @property
    def is_impaired(self):
        return self.disk.is_full or self.is_database_down

    def settle(self):
        """Waits until nothing more happens at this time. Returns the next time that it will."""
        if not self.is_on or self.is_database_down:
            return None
        self._wait(self._is_old_idle if self._is_old else self._is_idle)
        return min((each for each in self._due if each > now()), default=None)

    def let_a_minute_pass(self):
        """Returns once the service has looked for incidents, and has told or pinged."""
        self._clock.advance(minutes=1)
        began = now()
        if self._is_old:
            self._outside.take_ping()  # 0.2.0 has no heartbeat, so no monitor is set up yet.
        elif self.is_on and self.is_impaired:
            deadline = time.monotonic() + PATIENCE_SECONDS / 5
            while not self._outside.person.knows_of("storage") and time.monotonic() < deadline:
                if self._outside.is_chat_down or now() > began + 5 * MINUTE:
                    return
                self._keep_running()
                time.sleep(IMPAIRED_SECONDS)
                self._clock.advance(seconds=20)
        elif self.is_on:
            self._wait(lambda db: (db.scalar(_NEXT_PING) or began) > began and self._is_idle(db))
            self._wait(lambda db: self._outside.last_ping > began or db.scalar(_OPEN))
            with self._engine.connect() as db:
                is_in_grace = db.scalar(_UNSERVED.where(incidents.c.opened_at > began - MINUTE))
            if is_in_grace:
                self.let_a_minute_pass()

    def deliver(self, name, ticket):
        """Sends a webhook as GitHub would, and says whether it was taken."""
        if not (self.is_on and (service := running_service(self._home))):
            return False
        body = json.dumps(ticket).encode()
        signature = hmac.new(self._hook.secret.encode(), body, hashlib.sha256).hexdigest()
        headers = {"X-Hub-Signature-256": f"sha256={signature}", "X-GitHub-Delivery": name}
        url = f"{service.url}/hooks/{self._hook.schedule_id}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(urllib.request.Request(url, body, headers), timeout=5).close()
        except OSError:
            return False
        return True

    def note_files(self):
        """The service finds new files by itself, but takes real seconds for that."""
        self._has_new_files = True

    def save(self, name, form, has_bug):
        with self._client() as client:
            self._save(client, name, JOBS[name].body, form, has_bug)

    def change_settings(self, kind=None):
        """Edits settings.toml, and waits for the service to end, as it must by itself."""
        changes = {
            None: {},
            "harmless setting": {"max_parallel_runs": 3 + self.starts % 7, "deny_tools": ["a.b"]},
            "setting denies a tool": {"deny_tools": ["desk.send"]},
            "setting drops the mount": {"mount": []},
            "setting drops the host": {"secret": []},
        }[kind]
        if self._usual | changes != self._settings:
            self.settle()
            self._write_settings(changes)
            self._process.wait(PATIENCE_SECONDS)

    def store_key(self):
        with self._client() as client:
            client.secrets.set("SHOP_KEY", self._outside.key)

    def troubles(self):
        """Returns the job and the words of each incident, as `runwright status` shows them."""
        with self._client() as client:
            found = [
                each for each in client.incidents() if each.kind not in ("approval", "outcome")
            ]
        return [(each.tool, f"{each.title}: {each.cause} {each.fix}") for each in found]

    def try_again(self, name):
        self.settle()
        with self._client() as client, contextlib.suppress(Conflict):
            for incident in client.incidents():
                if incident.tool == name and incident.kind == "failing":
                    client.schedules.run(incident.schedule_id)

    def review(self, answer):
        """Answers what waits, and what then follows, as at `runwright approvals review`."""
        with self._client() as client:
            while not self.is_impaired and (waiting := client.approvals.list()):
                with contextlib.suppress(Conflict):
                    answer(client.approvals, waiting[0])
                self.settle()

    def _client(self):
        return Runwright(home=self._home, database_url=self._url)

    def _save(self, client, name, body, form=0, has_bug=False):
        code, uses = source_of(body, self._outside.url, form, has_bug)
        client.saved.save(name, code, uses=uses, keep_rules=True)

    def _write_settings(self, changes):
        self._settings = self._usual | changes
        (draft := self._home / "draft").write_text(tomlkit.dumps(self._settings))
        draft.replace(self._home / "settings.toml")

    def _keep_running(self):
        """Starts the service whenever it has ended, as its manager would. Says whether it is up."""
        if self._is_old:
            return True
        if self._process is None or self._process.poll() is not None:
            self._engine.dispose()  # The new process must find the files as a crash leaves them.
            self._process = subprocess.Popen(
                [*self._command, "service", "run"],
                env=environment(self._home, database_url=self._url),
                stdin=subprocess.DEVNULL,
                stderr=self._log,
            )
            self.starts, self._is_up = self.starts + 1, False
        if not self._is_up:
            self._is_up = getattr(running_service(self._home), "pid", None) == self._process.pid
        return self._is_up

    def _wait(self, is_over):
        began = time.monotonic()
        while True:
            if self._keep_running():
                with self._engine.connect() as connection:
                    if is_over(connection):
                        return
            waited = time.monotonic() - began
            if self.is_impaired and waited > IMPAIRED_SECONDS:
                return
            assert waited < PATIENCE_SECONDS, self._diagnosis()
            time.sleep(POLL_SECONDS + waited / 20)

    def _is_idle(self, db):
        if self._has_new_files and self._settings["mount"]:
            if db.scalar(_REPORTED) < len(list(self.inbox.iterdir())):
                return False
            self._has_new_files = False
        moment, rows = now(), db.execute(_SCHEDULES).all()
        self._due = [row.due_at for row in rows if row.last_run_counted and row.due_at]
        for row in (row for row in rows if not row.last_run_counted):
            if not (row.asks or (row.status == "queued" and row.waiting_for)):
                return False
        for row in db.execute(_CHANNELS_WITH_WORK):
            if row.due_at is None or row.due_at <= moment or row.failures < TRIES_UNTIL_UNDELIVERED:
                self._due.append(row.due_at or moment)
        return min(self._due) > now()

    def _is_old_idle(self, db):
        if self._process.poll() is not None:  # It was killed, and the upgrade comes next.
            return True
        rows = db.execute(_OLD_SCHEDULES).all()
        self._due = [row.next_run for row in rows]
        return all(row.next_run > now() and row.status in (None, "completed") for row in rows)

    def _diagnosis(self):
        log = (self._folder / "service.log").read_text()[-3000:]
        with self._engine.connect() as connection:
            rows = connection.execute(_OLD_SCHEDULES if self._is_old else _SCHEDULES).all()
        return "\n".join([f"Stuck at {now()}:", *map(str, rows), log])
