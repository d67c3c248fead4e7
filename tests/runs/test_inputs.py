"""What nodes are given: files, what others were asked, and an effort."""

import json
import os

import pytest

from runwright import AsyncRunwright, InvalidInput, LimitExceeded
from runwright.testing import Answer, listed_model
from tests.models.strict import LISTS
from tests.support.server import run_cli

pytestmark = pytest.mark.anyio

MODES = ("single", "collective", "cascade", "plan", "swarm")
GRAPH = {"subtasks": [{"id": "a", "task": "Count the cats"}, {"id": "b", "task": "Count the dogs"}]}


def splitting(request):
    return json.dumps(GRAPH) if "Split this task" in request.text else "FAIL or not, an answer"


@pytest.fixture
def data(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "notes.txt").write_text("three cats\ntwo dogs\n")
    return folder


@pytest.fixture
def mounted(make_app, server, data):
    return make_app(**server.settings, mount=[str(data)], task_limit=20_000)


@pytest.mark.parametrize("listed", LISTS)
@pytest.mark.parametrize("band", ["low", "medium", "high", "any"])
async def test_every_mode_finishes_in_every_band_with_no_refusal(ask, server, listed, band):
    server.models, server.script = LISTS[listed], splitting
    for mode in MODES:
        run = await ask(mode=mode, budget=band)
        assert {node.status for node in run.nodes} == {"completed"}, run.error
        assert not [note for note in run.data["notes"] if "in place of" in note]
    assert not [request.refused for request in server.requests if request.refused]


async def test_a_small_budget_lowers_the_effort_so_that_the_merge_is_paid_too(ask, app, server):
    server.models = LISTS["own"]
    run = await ask(mode="collective", max_usd=0.25, reasoning_effort="MAX")
    assert {node.status for node in run.nodes} == {"completed"} and server.bill <= 0.25
    assert {request.body["reasoning"]["effort"] for request in server.requests} != {"max"}
    assert "reasoning_lowered" in [event.type for event in await app.runs.events("ada", run.run_id)]


@pytest.mark.parametrize("mode", MODES)
async def test_every_node_gets_the_files(ask, mounted, server, data, mode):
    server.script = splitting
    run = await ask(on=mounted, mode=mode, files=[str(data / "notes.txt")])
    assert run.status == "completed"
    assert all(request.text.count("three cats\ntwo dogs") == 1 for request in server.requests)


async def test_the_splitter_knows_of_no_tools_and_the_merge_of_each_part(ask, server):
    server.script = splitting
    await ask(mode="swarm")
    assert "no tools" in server.requests[0].text
    for told in ("task-1 was asked: Count the cats", "task-2 was asked: Count the dogs"):
        assert told in server.requests[-1].text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_reads_the_same_however_it_was_saved(ask, mounted, server, data, encoding):
    (data / 'a "b".txt').write_bytes("café\r\nau lait".encode(encoding))
    await ask(on=mounted, files=['a "b".txt'])
    assert '"file a &quot;b&quot;.txt">\ncafé\nau lait\n</input>' in server.requests[0].text


async def test_nothing_outside_the_mounts_can_be_named(ask, make_app, mounted, server, data, home):
    (outside := data.parent / "private.txt").write_text("private")
    (data / "link.txt").symlink_to(outside)
    (data / "up").symlink_to(data.parent)
    for name in (outside, "../private.txt", "link.txt", "up/private.txt", data.parent / "absent"):
        with pytest.raises(InvalidInput, match=r"no mounted folder|No such file"):
            await ask(on=mounted, files=[str(name)])
    with pytest.raises(InvalidInput, match="--mount"):
        await ask(files=[str(data / "notes.txt")])
    wide = make_app(**server.settings, mount=[str(home.parent)])
    with pytest.raises(InvalidInput, match="no mounted folder"):
        await ask(on=wide, files=[str(home / "runwright.db")])
    assert server.requests == []


async def test_what_is_no_small_text_file_is_refused_with_its_cause(ask, mounted, server, data):
    os.mkfifo(data / "pipe")
    (data / "picture.png").write_bytes(b"\x89PNG\0")
    (data / "loop").symlink_to(data / "loop")
    causes = {
        "absent.txt": "No such file",
        ".": "a folder",
        "pipe": "special file",
        "picture.png": "not UTF-8",
        "loop": "no valid path|symbolic links",
        "a\0b": "no valid path",
    }
    for name, cause in causes.items():
        with pytest.raises(InvalidInput, match=cause):
            await ask(on=mounted, files=[name])
    for name in ("one", "two"):
        (data / name).write_text("x" * 12_000)
    with pytest.raises(LimitExceeded, match=r"With two.*RUNWRIGHT_TASK_LIMIT"):
        await ask(on=mounted, files=["one", "two"])
    assert server.requests == []


async def test_files_count_in_the_pick_and_a_cut_is_told(ask, mounted, server, data):
    server.models.append(listed_model("tiny/best", rating=99, context=2000))
    (data / "long.txt").write_text("word " * 3000)
    assert (await ask(on=mounted, files=["long.txt"])).data["model"] == "acme/large"
    run = await ask(on=mounted, files=["long.txt"], models=["tiny/best"])
    assert "file long.txt had to be cut" in run.summary


async def test_members_that_fail_alike_are_reported_once(ask, server):
    server.script = lambda request: Answer.error(401, "No such key")
    run = await ask(mode="collective")
    assert run.error.count("No such key") == run.error.count("OPENROUTER_API_KEY") == 1


def test_ask_takes_files_and_an_effort_and_says_when_no_budget_binds(home, server, data):
    server.models = [{"id": "proxy"}]
    flags = ["--mount", str(data), "--file", "notes.txt", "--reasoning-effort", "Low"]
    ran = run_cli(home, "ask", "Sum up", "--max-usd", "0.01", *flags, env=server.env)
    assert (ran.returncode, ran.stdout) == (0, "Answer from proxy\n")
    (request,) = server.requests
    assert "three cats" in request.text and request.body["reasoning_effort"] == "low"
    assert "No budget binds" in ran.stderr and "of $0.01" not in ran.stderr


async def test_a_saved_tool_can_give_a_run_only_the_files_that_it_may_use(home, server, data):
    (data / "shared").mkdir()
    (data / "shared/pets.txt").write_text("one parrot")
    code = (
        "from sandbox_py import spawn\n"
        "async def main(name: str):\n"
        f"    return await spawn('Sum it up', files=['{data}/' + name])"
    )
    async with AsyncRunwright(home=home, mount=[str(data)], **server.settings) as client:
        await client.saved.save("sum_up", code, uses=[f"mount:{data}/shared"])
        allowed = await client.saved.call("sum_up", {"name": "shared/pets.txt"})
        refused = await client.saved.call("sum_up", {"name": "notes.txt"})
    assert allowed["successful"], allowed
    assert not refused["successful"] and "no mounted folder" in refused["error"]
    (request,) = server.requests
    assert "one parrot" in request.text
