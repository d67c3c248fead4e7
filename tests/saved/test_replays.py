"""A replay makes the same writes as the code that waited, and code that waits starves nothing."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from runwright.concurrency import cancel_and_wait
from runwright.notebooks.model import NewCell
from tests.approvals.support import answer, waiting
from tests.sandbox.conftest import JAILS
from tests.saved.support import data, run, save
from tests.saved.test_once import is_suspended
from tests.support.api import Api
from tests.support.server import RUNWRIGHT, environment, eventually

pytestmark = pytest.mark.anyio

HEAD = """
import asyncio, json, os, random, secrets, uuid
from pathlib import Path
from sandbox_py.servers import shop
"""
FACTS = """
assert not os.listdir()
Path("chart.png").write_text("chart")
facts = [os.path.abspath("chart.png"), ", ".join(set("abcdefghijkl")), random.random()]
await shop.post("#a", json.dumps(facts))
"""
POSTS = "await shop.post('#a', 'hi')"


async def save_as(app, kind, name, body, **options):
    if kind == "module":
        lines = "".join(f"    {line}\n" for line in body.splitlines())
        return await save(app, name, f"{HEAD}\nasync def main():\n    'Go.'\n{lines}", **options)
    cells = [NewCell(type="code", filename="main.py", content=HEAD + body)]
    notebook = await app.notebooks.create("ada", name, "python", cells=cells)
    return await save(app, name, await app.saved.notebook_as_file("ada", notebook.id))


async def start(app, name):
    run_id = await app.saved.start("ada", name, {})
    return run_id, asyncio.create_task(app.runs.wait("ada", run_id))


async def approve_after_suspension(app):
    (asked,) = await waiting(app)
    await eventually(lambda: is_suspended(app, asked.run_id))
    await answer(app, asked)
    return asked


@pytest.mark.parametrize("jail", JAILS)
async def test_a_replay_in_another_process_has_the_same_path_and_seeds(make_app, shop, home, jail):
    settings = {"confirm": "writes", "sandbox": jail}
    app, kinds = make_app(**settings, serve_runs=False), ("module", "notebook")
    for kind in kinds:
        await save_as(app, kind, kind, FACTS)
    with subprocess.Popen([*RUNWRIGHT, "worker"], env=environment(home, **settings)) as worker:
        try:
            run_ids = [await app.saved.start("ada", kind, {}) for kind in kinds]
            asked = await waiting(app, 2)
            first = {each.within: json.loads(each.arguments["text"]) for each in asked}
            # The server that is given such a path must be able to read the file.
            assert [Path(path).read_text() for path, *_ in first.values()] == ["chart"] * 2
        finally:
            worker.kill()
    await answer(app := make_app(**settings), *asked)
    for run_id in run_ids:
        assert await app.runs.wait("ada", run_id) == "completed"
    assert sorted(map(json.loads, shop.posts)) == sorted(first.values())

    for kind in kinds:
        await run(make_app(sandbox=jail), kind)
        *same, number = json.loads(shop.posts[-1])
        assert same == first[f"{kind}@1"][:2] and number != first[f"{kind}@1"][2]


@pytest.mark.parametrize("jail", JAILS)
async def test_calls_at_once_have_folders_of_their_own(make_app, shop, jail):
    app = make_app(confirm="writes", sandbox=jail)
    await save_as(app, "module", "chart", FACTS)
    runs = [(await start(app, "chart"))[1] for _ in range(2)]
    paths = [json.loads(each.arguments["text"])[0] for each in await waiting(app, 2)]
    assert len(set(paths)) == 2 and all(Path(path).exists() for path in paths)
    reads = "def main(paths: list[str]):\n    'Read.'\n    import subprocess\n"
    reads += "    return [subprocess.run(['cat', path]).returncode for path in paths]"
    await save(app, "reads", reads)
    assert await data(app, "reads", paths=paths) == [1, 1]

    await cancel_and_wait(*runs)
    await app.aclose()
    app = make_app(confirm="writes", sandbox=jail)
    await answer(app, *(asked := await waiting(app, 2)))
    statuses = await asyncio.gather(*(app.runs.wait("ada", each.run_id) for each in asked))
    assert statuses == ["completed"] * 2
    assert {json.loads(text)[0] for text in shop.posts} == set(paths)


async def test_a_replay_repeats_random_in_its_items_but_no_secret_or_finished_append(
    make_app, shop, tmp_path
):
    (folder := tmp_path / "out").mkdir()
    app = make_app(confirm="writes", approval_hold=0, mount=[f"{folder}:rw"])
    body = f"""
from sandbox_py import each, once
def append(name, text):
    with open(Path({str(folder)!r}, name), "a") as file:
        file.write(text + "\\n")
async def send(name):
    await shop.post("#a", f"{{name}} {{random.random()}}")
    append("items", name)
Path({str(folder)!r}, secrets.token_hex()).write_text(uuid.uuid4().hex)
await once("note", lambda: append("once", "x"))
await each(["a", "b"], send)
await shop.post("#a", str(random.random()))
"""
    await save_as(app, "module", "load", body)
    _, ending = await start(app, "load")
    asked = [(await approve_after_suspension(app)).arguments["text"] for _ in range(3)]
    assert await ending == "completed" and shop.posts == asked
    lines = {file.name: file.read_text().split() for file in folder.iterdir()}
    assert (lines.pop("once"), lines.pop("items")) == (["x"], ["a", "b"])
    assert len({text for (text,) in lines.values()}) == 4


@pytest.mark.skipif(not (shutil.which("bwrap") and shutil.which("curl")), reason="no proxy or curl")
async def test_an_approved_upload_with_curl_is_sent_by_the_replay(make_app, shop):
    with Api() as api:
        app = make_app(confirm="writes", approval_hold=0, allow_host=[api.host])
        body = f"Path('a').write_text('chart')\nos.system('curl -sF file=@a {api.url}/rates')"
        await save_as(app, "module", "upload", body, uses=[f"host:{api.host}"])
        _, ending = await start(app, "upload")
        await approve_after_suspension(app)
        assert await ending == "completed" and [b"chart" in each for each in api.writes] == [True]


@pytest.mark.parametrize("hold", [None, 0], ids=["alive", "replayed"])
async def test_a_file_that_arrives_while_the_loader_waits_is_loaded_once(
    make_app, shop, tmp_path, hold
):
    (folder := tmp_path / "in").mkdir()
    app = make_app(
        confirm_tools="shop.delete-row", approval_hold=hold, mount=[str(folder)], replay_wait=0.05
    )
    body = f"""
from sandbox_py import state
for name in sorted(os.listdir({str(folder)!r})):
    if name not in state:
        await shop.post("#rows", name)
        state[name] = True
await shop.delete_row(note="the totals are off")
"""
    await save_as(app, "module", "load", body)
    (folder / "a").touch()
    for _ in range(2):
        _, ending = await start(app, "load")
        (asked,) = await waiting(app)
        if hold == 0:
            await eventually(lambda: is_suspended(app, asked.run_id))  # noqa: B023
        (folder / "b").touch()
        await answer(app, asked)
        assert await ending == "completed"
    assert shop.posts == ["a", "b"] and len(shop.calls("delete-row")) == 2


@pytest.mark.parametrize("kind", ["module", "notebook"])
async def test_runs_that_wait_stay_alive_up_to_the_limit_and_starve_nothing(
    make_app, shop, monkeypatch, kind
):
    monkeypatch.setattr("runwright.sandbox.plans.MOST_WAITING", 0)
    limits = dict.fromkeys(["max_parallel_runs", "max_parallel_code", "max_kernels"], 1)
    app = make_app(confirm="writes", max_waiting_runs=2, **limits)
    await save_as(app, kind, "asks", POSTS)
    await save_as(app, kind, "quick", "pass")
    runs = dict([await start(app, "asks") for _ in range(3)])
    asked = await waiting(app, 3)
    assert (await run(app, "quick")).status == "completed"
    assert sum([await is_suspended(app, run_id) for run_id in runs]) == 1
    await answer(app, *asked)
    assert await asyncio.gather(*runs.values()) == ["completed"] * 3


def pss_in_mib(process):
    try:
        return process.memory_full_info().pss / 2**20
    except psutil.NoSuchProcess:
        return 0


@pytest.mark.slow
@pytest.mark.parametrize(("alive", "most_mib"), [(32, 1000), (100, 2400)])
async def test_the_memory_of_a_hundred_jobs_that_wait(make_app, shop, home, alive, most_mib):
    settings = {"confirm": "writes", "max_waiting_runs": alive}
    app = make_app(**settings, serve_runs=False)
    await save_as(app, "module", "asks", POSTS)
    variables = environment(home, log_level="warning", **settings)
    with subprocess.Popen([*RUNWRIGHT, "worker"], env=variables) as worker:
        try:
            run_ids = [await app.saved.start("ada", "asks", {}) for _ in range(100)]
            asked = await waiting(app, 100)
            family = [parent := psutil.Process(worker.pid), *parent.children(recursive=True)]
            sizes = [pss_in_mib(each) for each in family]
            print(f"{alive} alive: {sum(sizes):.0f} MiB of PSS, {sizes[0]:.0f} in the worker")
            await answer(app, *asked)
            await eventually(lambda: len(shop.posts) == len(run_ids))
        finally:
            worker.terminate()
    assert sum(sizes) < most_mib


async def test_a_file_that_the_code_left_open_is_kept_whole(app):
    code = "def main():\n 'Go.'\n global file\n file = open('r.txt', 'w')\n file.write('x')"
    await save(app, "report", code)
    ended = await run(app, "report")
    assert (await app.runs.artifact("ada", ended.run_id, "file:r.txt")).content == "x"


@pytest.mark.parametrize("answered", [0, 1])
async def test_a_wait_that_its_process_did_not_outlast_costs_the_run_no_time(
    make_app, shop, clock, answered
):
    app = make_app(confirm="writes")
    await save_as(
        app, "module", "asks", "await asyncio.gather(*(shop.post('#a', x) for x in 'ab'))"
    )
    run_id, ending = await start(app, "asks")
    asked = await waiting(app, 2)

    async def has_noted_its_wait():
        return "waiting" in [event.type for event in await app.runs.events("ada", run_id)]

    await eventually(has_noted_its_wait)
    clock.advance(hours=8)
    if answered:  # Its write is the run's last sign of life.
        await answer(app, asked.pop())
        await eventually(lambda: is_sent(app))
    await cancel_and_wait(ending)
    await app.aclose()
    await answer(app := make_app(confirm="writes"), *asked)
    assert await app.runs.wait("ada", run_id) == "completed" and sorted(shop.posts) == ["a", "b"]
    assert (await app.runs.record("ada", run_id)).seconds_left > 60


async def is_sent(app):
    calls = await app.tools.for_user("ada").gate.journal.latest(10, None)
    return any(each.outcome == "ok" for each in calls)
