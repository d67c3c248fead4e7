"""A call ends before its job does, sleep doesn't count, and an ending process finishes a send."""

import asyncio
import contextlib
import signal
import subprocess

import psutil
import pytest

from tests.approvals.support import waiting
from tests.saved.support import call, run, save
from tests.support.api import Api
from tests.support.server import PATIENCE_SECONDS, RUNWRIGHT, environment, eventually
from tests.support.timing import skip_ahead

pytestmark = pytest.mark.anyio

INBOX = """
from sandbox_py import FetchError, fetch, state
from sandbox_py.servers import shop

async def send(name, url):
    if name == "b" and not url:
        return (await shop.sleep(seconds=60))["outcome"]
    if name != "b":
        return (await shop.post("#a", name))["outcome"]
    try:
        return "ok" if (await fetch(url, content=name)).status == 200 else "failed"
    except FetchError as error:
        return error.outcome

async def main(url: str = "") -> None:
    '''The upstream holds b.'''
    for name in "abc":
        state[name] = await send(name, url)
"""
ALL_SENT = dict.fromkeys("abc", "ok")


def with_timeout(seconds, code):
    return f"# /// script\n# [tool.runwright]\n# timeout = {seconds}\n# ///\n{code}"


@pytest.fixture
def api():
    with Api() as served:
        yield served


@pytest.fixture
async def app(make_app, shop, api):
    app = make_app(allow_host=[api.host], http_timeout=300)
    await app.tools.for_user("ada").call("shop", "look", {})
    return app


@contextlib.contextmanager
def started(home, command, api, **settings):
    variables = environment(home, allow_host=[api.host], port=0, log_level="info", **settings)
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(
            [*RUNWRIGHT, *command.split()],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


async def save_inbox(app, api, timeout):
    await save(app, "inbox", with_timeout(timeout, INBOX), uses=["shop.*", f"host:{api.host}"])


@pytest.fixture
def queue_inbox(make_app, api):
    """Leaves a run of the inbox job for another process."""
    caller = make_app(allow_host=[api.host], serve_runs=False)
    return lambda: caller.saved.start("ada", "inbox", {"url": f"{api.url}/hold"})


@pytest.mark.parametrize("by", ["tool", "request"])
async def test_a_hanging_call_is_unknown_and_the_job_goes_on(app, shop, api, by):
    await save_inbox(app, api, 300)
    ending = asyncio.create_task(run(app, "inbox", url=f"{api.url}/hold" * (by == "request")))
    await eventually(lambda: api.writes or shop.calls("sleep"))
    skip_ahead(240)
    ended = await ending
    assert ended.status == "completed", ended.error
    assert await app.saved.state("ada", "inbox") == ALL_SENT | {"b": "unknown"}
    assert "most of the time that the tool had left" in ended.data["failed_calls"][0]
    assert shop.posts == ["a", "c"] and (await waiting(app))[0].kind == "outcome"


async def test_a_hanging_read_is_not_told_as_a_write(app, api):
    code = f"from sandbox_py import fetch\nasync def main(): await fetch('{api.url}/hold')"
    await save(app, "poll", with_timeout(300, code))
    ending = asyncio.create_task(run(app, "poll"))
    await eventually(lambda: api.seen)
    skip_ahead(240)
    error = (await ending).error
    assert "only reads" in error and "taken effect" not in error


async def test_no_write_starts_when_the_time_is_nearly_up(app, shop):
    code = """
from sandbox_py.servers import shop
async def main() -> list:
    'Each call hangs.'
    outcomes = []
    while "refused" not in outcomes:
        outcomes.append((await shop.sleep(seconds=60 + len(outcomes)))["outcome"])
"""
    await save(app, "stuck", with_timeout(300, code))
    ending = asyncio.create_task(call(app, "stuck"))
    await eventually(lambda: shop.calls("sleep"))
    skip_ahead(295)
    await ending
    assert len(shop.calls("sleep")) == 1


async def test_a_job_that_is_stopped_names_its_calls_in_flight(make_app, tmp_path):
    (folder := tmp_path / "out").mkdir()
    app = make_app(mount=[f"{folder}:rw"])
    slow = f"import time\ndef main():\n    open('{folder}/begun', 'w')\n    time.sleep(600)"
    await save(app, "slow", slow)
    code = "from sandbox_py import call_tool\nasync def main():\n    'Go.'\n"
    await save(app, "outer", with_timeout(60, code + "    await call_tool('saved', 'slow')"))
    ending = asyncio.create_task(call(app, "outer"))
    await eventually((folder / "begun").exists)
    skip_ahead(60)
    assert "No answer had come from saved.slow." in (await ending)["error"]


def signal_all(processes, number):
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.send_signal(number)


async def test_time_asleep_doesnt_count(app, shop, api, home, queue_inbox):
    await save_inbox(app, api, 12)
    with started(home, "worker", api, http_timeout=10) as worker:
        run_id = await queue_inbox()
        await eventually(lambda: api.writes)
        family = [parent := psutil.Process(worker.pid), *parent.children(recursive=True)]
        signal_all(family, signal.SIGSTOP)
        await asyncio.sleep(12.5)  # Past the job's limit and the request's.
        signal_all(family, signal.SIGCONT)
        await asyncio.sleep(0.3)
        api.go_on.set()
        assert await app.runs.wait("ada", run_id) == "completed"
    assert await app.saved.state("ada", "inbox") == ALL_SENT


@pytest.mark.parametrize(
    ("command", "closes_input"),
    [("serve", True), ("serve", False), ("serve --http", False), ("worker", False), ("web", False)],
)
async def test_a_process_that_ends_finishes_its_send_and_starts_no_other(
    app, shop, api, home, queue_inbox, command, closes_input
):
    await save_inbox(app, api, 300)
    log = home / "log"
    with started(home, command + " --no-browser" * (command == "web"), api) as process:
        run_id = await queue_inbox()
        await eventually(lambda: api.writes)
        if closes_input:  # A client sends SIGTERM too, if the server doesn't end at once.
            process.stdin.close()
            await eventually(lambda: "Waiting at most" in log.read_text())
        process.send_signal(signal.SIGTERM)
        await eventually(lambda: any(x in log.read_text() for x in ("Waiting at most", "Draining")))
        api.go_on.set()
        assert await asyncio.to_thread(process.wait, PATIENCE_SECONDS) == 0
    assert shop.posts == ["a"] and "Traceback" not in log.read_text()

    assert await app.runs.wait("ada", run_id) == "completed"
    assert await app.saved.state("ada", "inbox") == ALL_SENT
    assert (shop.posts, api.writes) == (["a", "c"], [b"b"])
    assert not await app.approvals.latest("ada")


async def test_a_process_that_is_killed_during_a_send_repeats_nothing(
    app, shop, api, home, queue_inbox
):
    await save_inbox(app, api, 300)
    with started(home, "worker", api):
        run_id = await queue_inbox()
        await eventually(lambda: api.writes)
    assert await app.runs.wait("ada", run_id) == "completed"
    assert await app.saved.state("ada", "inbox") == ALL_SENT | {"b": "unknown"}
    assert (shop.posts, api.writes) == (["a", "c"], [b"b"])
    assert (await waiting(app))[0].kind == "outcome"
