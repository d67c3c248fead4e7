"""Start and come back: a call answers in time, and any server follows the work."""

import asyncio

import pytest

from tests.notebooks.test_processes import server_on
from tests.notebooks.test_toolset import FOREVER, Book
from tests.support.server import serve

pytestmark = pytest.mark.anyio

UNTIL_GO = (
    "import os, time\nprint('so far', flush=True)\n"
    "while not os.path.exists('go'): time.sleep(0.01)\n6 * 7"
)


@pytest.fixture(scope="module")
async def servers(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    async with serve(home, "--max-wait", "0") as first, serve(home) as second:
        yield home, first, second


@pytest.fixture
async def books(servers):
    """A notebook on a server with --max-wait, on one without, and the file that ends a cell."""
    home, first, second = servers
    book = await Book.create(first)
    return book, Book(second, book.id), home / "notebooks" / book.id / "work" / "go"


async def activity(book):
    opened = await book.call("notebook_open")
    return opened["running"], opened["queued"]


async def test_cells_go_on_after_their_answer_and_another_server_follows_them(books):
    here, there, go = books
    quick = await here.run("'an earlier output'", wait=200)
    assert (quick["state"], quick["success"]) == ("finished", True)
    slow, later = await here.run(UNTIL_GO, timeout=200), quick["cell"]["id"]
    assert (slow["state"], slow["success"], slow["exitCode"]) == ("running", False, None)
    slow = slow["cell"]["id"]
    behind = await there.call("cell_update", cellId=later, content="_ + 1", run=True, wait=0)
    assert (behind["state"], behind["value"]) == ("running", None)

    await there.wait_for(slow, state="running", stdout="so far\n")
    assert await activity(there) == ([slow], [later])
    assert (await here.call("cell_output", cellId=later, wait=0.1))["state"] == "running"
    cancelled = asyncio.create_task(there.call("cell_output", cellId=slow, wait=200))
    following = asyncio.create_task(there.call("cell_output", cellId=later, wait=200))
    await activity(there)
    cancelled.cancel()
    await activity(there)
    go.touch()
    assert ((await following)["state"], following.result()["value"]) == ("finished", "43")
    assert await activity(here) == ([], [])


async def test_with_no_wait_a_follow_up_answers_when_there_is_more_to_read(books):
    here, there, go = books
    slow = await here.run(f"{UNTIL_GO}\nprint('more', flush=True)\ntime.sleep(600)", timeout=200)
    slow = slow["cell"]["id"]
    first = await there.call("cell_output", cellId=slow)
    assert (first["state"], first["stdout"]) == ("running", "so far\n")
    following = asyncio.create_task(there.call("cell_output", cellId=slow, offset=7))
    await activity(there)
    go.touch()
    assert ((await following)["state"], following.result()["stdout"]) == ("running", "more\n")
    await there.call("cell_stop", cellId=slow)


async def test_a_notebook_is_followed_to_its_end(books):
    here, there, go = books
    gif = "display({'image/gif': 'R0lGODlh'}, raw=True)"
    first, slow, deleted, last = [
        await here.add(source) for source in ("print(1)", UNTIL_GO, "1 / 0", gif)
    ]
    started = await here.call("notebook_execute", timeout=200)
    assert (started["state"], started["success"], started["failedCellId"]) == (
        "running",
        False,
        None,
    )
    follow = {"executionId": started["executionId"]}
    while len((so_far := await there.server.call("code_result", **follow, wait=0.1))["cells"]) < 2:
        assert so_far["state"] == "running"
    assert [(cell["cellId"], cell["state"]) for cell in so_far["cells"]] == [
        (first, "finished"),
        (slow, "running"),
    ]
    await there.wait_for(slow, stdout="so far\n")
    assert await activity(there) == ([slow], [deleted, last])
    await there.call("cell_delete", cellId=deleted)
    go.touch()
    result = await there.server.client.call_tool("code_result", follow | {"wait": 200})
    ended = result.structured_content
    assert (ended["state"], ended["success"], len(ended["cells"])) == ("finished", True, 3)
    assert result.content[1].mime_type == "image/gif"


async def test_a_notebook_is_stopped_as_a_whole_or_at_a_queued_cell(books):
    here, there, go = books
    slow, last = await here.add(UNTIL_GO), await here.add("print('RAN')")
    follow = {"executionId": (await here.call("notebook_execute", timeout=200))["executionId"]}
    await there.wait_for(slow, stdout="so far\n")
    stopped = await there.server.call("code_result", **follow, stop=True)
    assert (stopped["state"], stopped["success"]) == ("finished", False)
    assert (await there.call("cell_output", cellId=slow, wait=200))["exitCode"] == 130
    assert (await there.call("cell_output", cellId=last, wait=200))["state"] == "not_run"

    follow = {"executionId": (await here.call("notebook_execute", timeout=200))["executionId"]}
    await there.wait_for(slow, state="running", stdout="so far\n")
    await there.call("cell_stop", cellId=last)
    go.touch()
    ended = await there.server.call("code_result", **follow, wait=200)
    assert (ended["failedCellId"], ended["cells"][1]["stdout"]) == (last, "")


async def test_an_install_and_a_late_refusal_are_followed(books):
    here, there, _ = books
    for package, is_refused in [("six", False), ("six==0.0.0.1", True)]:
        answer = await here.raw("deps_install", packages=[package])
        if not answer.is_error and answer.structured_content["state"] == "running":
            follow = {"executionId": answer.structured_content["executionId"], "wait": 200}
            answer = await there.server.client.call_tool("code_result", follow)
        assert (answer.is_error, "six" in answer.content[0].text) == (is_refused, True)
    assert "No such task" in await there.server.refused("code_result", executionId="0")
    assert "wait" in await there.refused("deps_install", packages=[], wait=-1)


async def test_the_follower_learns_that_the_server_died(servers):
    home, _, second = servers
    there = await Book.create(second)
    behind, slow = await there.add("'an earlier output'"), await there.add(FOREVER)
    async with server_on(home) as doomed:
        started = await doomed.call("notebook_execute", sessionId=there.id, timeout=200, wait=0)
        await there.wait_for(slow, stdout="so far\n")
        await doomed.call("cell_execute", sessionId=there.id, cellId=behind, wait=0)
        following = asyncio.create_task(there.call("cell_output", cellId=behind, wait=200))
        doomed.process.kill()
    assert (await following)["state"] == "interrupted"
    page = await there.call("cell_output", cellId=slow, wait=200)
    assert (page["state"], page["stdout"]) == ("interrupted", "so far\n")
    ended = await second.call("code_result", executionId=started["executionId"], wait=200)
    assert (ended["state"], ended["success"]) == ("finished", False)
    assert "interrupted" in ended["error"]
