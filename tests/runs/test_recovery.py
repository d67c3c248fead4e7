"""Real processes are killed at seeded random points while they serve runs."""

import asyncio
import contextlib
import functools
import json
import os
import random
import re
import signal
import subprocess
import threading
import time
from collections import defaultdict
from unittest import mock

import pytest

from benchmarks.harness.stdio import runwright
from runwright.operations.states import UNFINISHED
from runwright.runs.request import RunRequest
from runwright.testing import Answer, ModelServer
from tests.support.postgres import own_postgres, postgres_programs
from tests.support.server import RUNWRIGHT, environment, eventually, serve_http
from tests.support.timing import freeze

pytestmark = pytest.mark.anyio

MODES = ["single", "collective", "cascade", "plan", "swarm"]
# A call's worst case is about $0.003, so this leaves room for some lost calls and not for many.
TIGHT_USD, AMPLE_USD = 0.006, 1
GRAPH = [
    {"id": id, "task": f"do {id}", "depends_on": on}
    for id, on in [("a", []), ("b", []), ("c", ["a"])]
]


def slow_and_dear(request, gate):
    """Uses every token that it may, so that the bill is as high as it can be."""
    delay = random.Random(request.text).uniform(0.02, 0.3)
    if "Split this task" in request.text:
        return Answer(json.dumps({"subtasks": GRAPH}), delay=delay, gate=gate)
    return Answer("FAIL", delay=delay, gate=gate, completion_tokens=request.max_tokens)


class Profiles:
    """Settings that differ in provider, mounts, policy or tools.

    Each has a model key of its own, and only `key-1` belongs to the other provider.
    """

    def __init__(self, folder, usual, other):
        self._servers = (usual, other)
        self.answering = threading.Event()
        self.answering.set()
        usual.script = other.script = functools.partial(slow_and_dear, gate=self.answering)
        (mounted := folder / "mounted").mkdir()
        (config := folder / "tools.json").write_text('{"mcpServers": {}}')
        differences = [{}, other.settings, {"mount": mounted}, {"read_only": True}]
        self.settings = [
            {**usual.settings, **each, "openrouter_api_key": f"key-{at}"}
            for at, each in enumerate([*differences, {"mcp_config": config}])
        ]
        usual.api_key = other.api_key = mock.ANY

    @property
    def requests(self):
        return [request for server in self._servers for request in server.requests]


@pytest.fixture
def profiles(tmp_path, server):
    with ModelServer() as other:
        yield Profiles(tmp_path, server, other)


def order(number):
    return {
        "task": f"Task #{number}#",
        "mode": MODES[number % len(MODES)],
        "max_tokens": 150,
        "max_usd": TIGHT_USD if number % 3 == 2 else AMPLE_USD,
    }


async def audit(app, server, accepted):
    """Every run kept to its provider and ceiling, and no finished node was asked again."""
    requests = defaultdict(list)
    for request in server.requests:
        requests[int(re.search(r"#(\d+)#", request.text)[1])].append(request)
    to_wall_clock = time.time() - time.monotonic()
    resumed = 0
    for number, (user, run_id, profile) in accepted.items():
        keys = {request.headers["authorization"] for request in requests[number]}
        assert all((key == "Bearer key-1") == (profile == 1) for key in keys)
        run = await app.runs.detail(user, run_id)
        out_of_money = run.max_usd == TIGHT_USD and run.error_code == "budget_exceeded"
        assert run.status == "completed" or out_of_money, (run.status, run.error)
        bill = sum(request.cost_usd for request in requests[number])
        assert bill <= run.cost.usd_estimate + 1e-9 <= run.max_usd + 1e-9
        for node in run.nodes:
            if node.status == "completed":
                raw = json.loads((await app.runs.artifact(user, run_id, node.id)).content)
                asked_at = [
                    request.received_at + to_wall_clock
                    for request in requests[number]
                    if request.model == node.model and request.text.endswith(raw["task"])
                ]
                assert max(asked_at) <= node.finished_at.timestamp(), (run_id, node.id)
        resumed += any(event.type == "resumed" for event in await app.runs.events(user, run_id))
    print(f"{len(accepted)} runs, {resumed} resumed, {len(server.requests)} calls")
    assert resumed


async def unfinished(app, accepted):
    users = {user for user, *_ in accepted.values()}
    return sum(
        [len(await app.runs.recent(u, status=s, limit=1000)) for u in users for s in UNFINISHED]
    )


async def called(server, count):
    async def probe():
        return len(server.requests) >= count

    await eventually(probe)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("runs", "kinds"), [(10, 2), pytest.param(50, 5, marks=pytest.mark.slow)])
async def test_every_run_finishes_though_its_server_is_killed(
    make_app, home, profiles, runs, kinds
):
    dice, accepted = random.Random(runs), {}
    at_once = 4 if runs <= 10 else 2
    servers = [environment(home, **each) for each in profiles.settings[:kinds]]
    while len(accepted) < runs:
        profile = len(accepted) // at_once % kinds
        with runwright(home=home, env=servers[profile]) as client:
            calls = len(profiles.requests)
            for number in range(len(accepted), min(runs, len(accepted) + at_once)):
                created = client.call("smartspawn_run_create", **order(number))
                accepted[number] = ("dev-local", created["run_id"], profile)
            await called(profiles, calls + dice.randint(0, min(at_once, 2)))
            await asyncio.sleep(dice.uniform(0, 0.4))
            os.kill(client.pid, signal.SIGKILL)
    app = make_app(serve_runs=False)

    async def all_ended():
        return not await unfinished(app, accepted)

    with contextlib.ExitStack() as stack:
        for env in servers:
            stack.enter_context(runwright(home=home, env=env))
        await eventually(all_ended)
    await audit(app, profiles, accepted)


@contextlib.contextmanager
def worker(home, **settings):
    process = subprocess.Popen(
        [*RUNWRIGHT, "worker"], env=environment(home, log_level="error", **settings)
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


class Fleet:
    """Servers and workers on one database. Each has its own home, as on its own machine.

    Each server has another profile, and the workers share those.
    """

    def __init__(self, folder, servers, workers, settings):
        self._folder, self._settings = folder, settings
        self._server_count = servers
        self.members = [None] * (servers + workers)
        self._stacks = [contextlib.ExitStack() for _ in self.members]

    def replace(self, index):
        """Kills a member, and starts another in its place."""
        if old := self.members[index]:
            getattr(old, "process", old).kill()
        self._stacks[index].close()
        start = serve_http if index < self._server_count else worker
        self.members[index] = self._stacks[index].enter_context(
            start(self._folder / f"machine-{index}", **self._settings[index % self._server_count])
        )

    def close(self):
        for stack in self._stacks:
            stack.close()


@pytest.mark.timeout(3600)
@pytest.mark.skipif(not postgres_programs(), reason="needs Postgres's own programs")
@pytest.mark.parametrize(
    ("servers", "workers", "rounds", "runs_a_round"),
    [(2, 1, 3, 5), pytest.param(5, 2, 25, 20, marks=pytest.mark.slow)],
)
async def test_a_fleet_outlasts_kills_and_a_restart_of_postgres(
    make_app, tmp_path, profiles, servers, workers, rounds, runs_a_round
):
    dice, accepted = random.Random(rounds), {}
    with own_postgres() as postgres, contextlib.ExitStack() as stack:
        shared = {"database_url": postgres.url, "process_timeout": 5}
        fleet = Fleet(tmp_path, servers, workers, [each | shared for each in profiles.settings])
        stack.callback(fleet.close)
        for index in reversed(range(servers + workers)):
            fleet.replace(index)
        profiles.answering.clear()
        for round in range(rounds):
            user, calls = f"user-{round % 3}", len(profiles.requests)
            async with fleet.members[round % servers].connect(user) as session:
                for number in range(len(accepted), len(accepted) + runs_a_round):
                    created = await session.call("smartspawn_run_create", **order(number))
                    accepted[number] = (user, created["run_id"], round % servers)
            await called(profiles, calls + (runs_a_round if round else 1))
            await asyncio.sleep(dice.uniform(0, 0.3))
            if round == 0:  # All that could hold these runs die, so some run is sure to resume.
                for index in range(0, servers + workers, servers):
                    fleet.replace(index)
                profiles.answering.set()
            elif round == rounds // 2:
                postgres.crash()
                await asyncio.sleep(1)
                postgres.start()
            else:
                fleet.replace(dice.randrange(servers + workers))

        app = make_app(database_url=postgres.url, serve_runs=False)
        for user, run_id, _ in accepted.values():
            assert await app.runs.wait(user, run_id, timeout=200) not in UNFINISHED
        await audit(app, profiles, accepted)
        await app.aclose()


async def test_a_worker_that_was_taken_for_dead_changes_nothing(
    make_app, tmp_path, server, postgres_url
):
    woken = threading.Event()
    server.queue(Answer("stale", gate=woken), "fresh")
    settings = {**server.settings, "database_url": postgres_url, "process_timeout": 2}
    front = make_app(**settings, serve_runs=False)
    run_id = (await front.runs.create("ada", RunRequest(task="t", mode="cascade"))).run_id
    with worker(tmp_path / "elsewhere", **settings) as sleeper:
        await called(server, 1)
        freeze(sleeper.pid, front.db)
        server.queue("PASS")
        assert await make_app(**settings).runs.wait("ada", run_id) == "completed"
        woken.set()
        sleeper.send_signal(signal.SIGCONT)

        async def has_settled():
            return not (await front.runs.result("ada", run_id)).cost.usd_reserved

        await eventually(has_settled)
        sleeper.terminate()
        sleeper.wait()
    assert (await front.runs.result("ada", run_id)).merged_output == "fresh"
    assert "stale" not in (await front.runs.artifact("ada", run_id, "tier-1")).content
    assert len(server.requests) == 3


async def test_a_worker_finishes_its_runs_on_sigterm_and_logs_their_ids(make_app, home, server):
    server.queue(Answer("late", delay=1))
    app = make_app(**server.settings, serve_runs=False)
    run_id = (await app.runs.create("ada", RunRequest(task="t"))).run_id
    with subprocess.Popen(
        [*RUNWRIGHT, "worker"], env=environment(home, server.env), stderr=subprocess.PIPE
    ) as process:
        try:
            await called(server, 1)
        finally:
            process.terminate()
        logs = [json.loads(line) for line in process.stderr]
    assert process.returncode == 0
    assert (await app.runs.result("ada", run_id)).merged_output == "late"
    ending = next(line for line in logs if line["message"] == "run finished")
    assert (ending["run_id"], ending["user"], ending["status"]) == (run_id, "ada", "completed")
