"""The toolset, through the official client and a real server."""

import asyncio
import base64
import json
import subprocess
from pathlib import Path

import nbformat
import pytest

from tests.support import npm
from tests.support.server import GENERATIONS, RUNWRIGHT, environment, serve, serve_http

pytestmark = pytest.mark.anyio

FOREVER = "import time\nprint('so far', flush=True)\ntime.sleep(600)"


class Book:
    def __init__(self, server, session_id):
        self.server = server
        self.id = session_id

    @classmethod
    async def create(cls, server, language="python"):
        created = await server.call("notebook_create", title="Test", language=language)
        return cls(server, created["session"]["sessionId"])

    async def call(self, tool, **arguments):
        return await self.server.call(tool, sessionId=self.id, **arguments)

    async def raw(self, tool, progress_callback=None, **arguments):
        arguments["sessionId"] = self.id
        return await self.server.client.call_tool(
            tool, arguments, progress_callback=progress_callback
        )

    async def refused(self, tool, **arguments):
        return await self.server.refused(tool, sessionId=self.id, **arguments)

    async def add(self, content, **more):
        return (await self.call("cell_create", type="code", content=content, **more))["cell"]["id"]

    async def run(self, content, **more):
        return await self.call("cell_create", type="code", content=content, run=True, **more)

    async def wait_for(self, cell_id, **expected):
        while True:
            page = await self.call("cell_output", cellId=cell_id, wait=0)
            if expected.items() <= page.items():
                return page
            await asyncio.sleep(0.05)

    async def start(self, content, **more):
        """A cell that is running and has printed "so far", and the call that waits for it."""
        cell_id = await self.add(content, **more)
        running = asyncio.create_task(self.call("cell_execute", cellId=cell_id, timeout=200))
        await self.wait_for(cell_id, state="running", stdout="so far\n")
        return cell_id, running


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    async with serve(tmp_path_factory.mktemp("home"), progress_interval=0.1) as session:
        yield session


@pytest.fixture(scope="module")
async def book(server):
    """Shared, since a kernel takes a second to start."""
    return await Book.create(server)


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_three_languages_resources_and_prompts(home, generation):
    async with serve(home, "--toolsets", "notebooks", generation=generation) as server:
        assert len((await server.client.list_tools()).tools) == 21
        book = await Book.create(server, "typescript")
        typescript = await book.run("export const n: number = await 21; console.error('ts')")
        assert (typescript["stderr"], typescript["cell"]["filename"]) == ("ts\n", "cell1.ts")
        script = "import { n } from './cell1.js'; console.log(n * 2); process.exitCode = 3"
        javascript = await book.run(script, filename="b.mjs")
        assert (javascript["stdout"], javascript["exitCode"]) == ("42\n", 3)
        python = await book.run("print('py')\n6 * 7", filename="c.py")
        assert (python["success"], python["stdout"], python["value"]) == (True, "py\n", "42")
        assert python["executionTime"] > 0

        uri, cell = f"srcbook://session/{book.id}", python["cell"]
        assert uri in [str(each.uri) for each in (await server.client.list_resources()).resources]
        assert json.loads(await server.read("srcbook://notebooks"))["total"] == 1
        assert json.loads(await server.read(uri))["cells"][2] == cell
        assert json.loads(await server.read(f"{uri}/cell/{cell['id']}")) == cell
        assert json.loads(await server.read(f"{uri}/cell/{cell['id']}/output"))["value"] == "42"
        assert json.loads(await server.read(f"{uri}/package.json"))["dependencies"] == {}
        for name, arguments, expected in [
            ("create_analysis_notebook", {"dataset_description": "rainfall"}, "rainfall"),
            ("debug_code_cell", {"cell_content": "a(", "error_message": "oops"}, "oops"),
            ("debug_code_cell", {"session_id": book.id, "cell_id": cell["id"]}, "6 * 7"),
            ("optimize_notebook", {"session_id": book.id}, "b.mjs"),
        ]:
            prompt = await server.client.get_prompt(name, arguments)
            assert expected in prompt.messages[0].content.text


def test_the_official_typescript_client(home):
    script = Path(__file__).with_name("typescript_client.mjs").read_text()
    finished = subprocess.run(
        ["node", "--input-type=module", "--eval", script, "--", *RUNWRIGHT, "serve"],
        cwd=npm.install("@modelcontextprotocol/sdk"),
        env=environment(home),
        stdout=subprocess.PIPE,
        check=True,
    )
    assert json.loads(finished.stdout) == [["py\n", 0], ["ts\n", 0], ["js\n", 2]]


async def test_editing_listing_and_deleting(server):
    book = await Book.create(server, "javascript")
    first, second = await book.add("1"), await book.add("2")
    text = await book.call("cell_create", type="markdown", content="# Hi", index=0, run=True)
    await book.call("cell_move", cellId=first, newIndex=2)
    updated = await book.call("cell_update", cellId=second, content="console.log(2)", run=True)
    assert (updated["stdout"], updated["cell"]["content"]) == ("2\n", "console.log(2)")
    opened = await book.call("notebook_open")
    assert [cell["id"] for cell in opened["cells"]] == [text["cell"]["id"], second, first]
    await book.call("cell_delete", cellId=first)
    (listed,) = (await server.call("notebook_list", limit=1))["notebooks"]
    assert (listed["sessionId"], listed["cellCount"]) == (book.id, 2)
    markdown = (await book.call("notebook_export"))["markdown"]
    copy = await server.call("notebook_open", content=markdown)
    assert [cell["content"] for cell in copy["cells"]] == ["# Hi", "console.log(2)"]
    await book.call("notebook_delete")
    assert "notebook_list" in await book.refused("notebook_open")


async def test_values_in_strings_are_taken_and_text_that_looks_like_json_stays_text(book):
    made = await book.call(
        "cell_create", type="code", content='{"a": [1]}', run="true", index="0", timeout="20"
    )
    assert (made["cell"]["content"], made["value"]) == ('{"a": [1]}', "{'a': [1]}")
    assert (await book.call("deps_install", packages="[]"))["installed"] == []


async def test_an_exception_is_a_result_with_a_plain_traceback(book):
    failed = await book.run("\n1 / 0", filename="divide.py")
    assert (failed["success"], failed["exitCode"]) == (False, 1)
    assert 'File "divide.py", line 2' in failed["stderr"]
    assert "\x1b" not in failed["stderr"]


async def test_displayed_markup_comes_as_its_source(book):
    shown = await book.run(
        "\ufefffrom IPython.display import HTML, Markdown\n"
        "display(HTML('<b>hi</b>'), HTML('<img src=data:image/png;base64,aGk=>'))\n"
        "Markdown('**x**')"
    )
    assert shown["displays"] == ["<b>hi</b>", "<IPython.core.display.HTML object>"]
    assert shown["value"] == "**x**"


async def test_a_cell_that_cannot_start_hides_no_earlier_result(server):
    book = await Book.create(server)
    await book.run("print('first')")
    await book.call("cell_create", type="code", content="{", filename="package.json")
    last = await book.call("cell_create", type="code", content="1", filename="last.js")
    ran = await book.call("notebook_execute")
    assert (ran["cells"][0]["stdout"], ran["failedCellId"]) == ("first\n", last["cell"]["id"])
    assert "package.json is not valid JSON" in ran["cells"][1]["stderr"]


async def test_a_timeout_gives_the_output_so_far_and_keeps_the_variables(book):
    await book.run("kept = 1")
    ended = await book.run(FOREVER, timeout=1)
    assert (ended["stdout"], ended["exitCode"], ended["timedOut"]) == ("so far\n", 124, True)
    assert (await book.run("import os; os._exit(9)"))["restored"]
    assert (await book.run("kept"))["value"] == "1"


async def test_a_long_cell_sends_progress(book):
    seen = []

    async def note(progress, total, message):
        seen.append(progress)

    cell_id = await book.add("import time; time.sleep(1)")
    assert not (await book.raw("cell_execute", note, cellId=cell_id)).is_error
    assert len(seen) > 1
    assert seen == sorted(set(seen))


async def test_a_running_cell_blocks_neither_other_work_nor_its_stop(server, book):
    cell_id, running = await book.start(FOREVER)
    other = await Book.create(server, "javascript")
    assert (await other.run("console.log(1)"))["stdout"] == "1\n"
    assert (await book.run("console.log(2)", filename="beside.js"))["stdout"] == "2\n"
    assert not running.done()
    await book.call("cell_stop", cellId=cell_id)
    stopped = await running
    assert (stopped["success"], stopped["stdout"], stopped["exitCode"]) == (False, "so far\n", 130)
    assert (await book.call("cell_stop", cellId=cell_id))["success"]


async def test_cancelling_the_call_or_deleting_the_cell_stops_it(book):
    cell_id, running = await book.start(FOREVER)
    running.cancel()
    assert (await book.wait_for(cell_id, state="finished"))["exitCode"] == 130
    cell_id, running = await book.start(FOREVER)
    await book.call("cell_delete", cellId=cell_id)
    assert (await running)["exitCode"] == 130


async def test_calls_sent_together_run_in_order(book):
    await book.run("order = []")
    cells = [await book.add(f"order.append({n})") for n in range(12)]
    await asyncio.gather(*(book.call("cell_execute", cellId=cell_id) for cell_id in cells))
    assert (await book.run("print(order)"))["stdout"] == f"{list(range(12))}\n"


async def test_a_plot_is_an_image_block_and_never_text(book):
    plot = "import matplotlib.pyplot as plt\nplt.plot([1, 3, 2]);"
    result = await book.raw("cell_create", type="code", content=plot, run=True, timeout=120)
    text, image = result.content
    png = base64.b64decode(image.data)
    assert (image.mime_type, png[1:4]) == ("image/png", b"PNG")
    assert len(png) < 200_000
    assert len(text.text) < 1000


async def test_images_that_are_false_too_large_or_too_many_are_not_sent(book):
    show = (
        "from base64 import b64encode\n"
        "for data in [b'no image', *[b'GIF89a' + bytes(n) for n in [2 << 20] + [1] * 9]]:\n"
        "    display({'image/gif': b64encode(data).decode(), 'text/html': 5}, raw=True)"
    )
    result = await book.raw("cell_create", type="code", content=show, run=True)
    assert [base64.b64decode(block.data) for block in result.content[1:]] == [b"GIF89a\0"] * 8
    assert "2 image(s)" in result.structured_content["notice"]


async def test_long_output_is_clipped_and_can_be_paged(book):
    whole = "".join(f"{n}é\n" for n in range(9000))
    ran = await book.run("for n in range(9000): print(f'{n}é')\ndisplay('a' * 15000, 'b' * 15000)")
    assert ran["truncated"]
    assert len(ran["stdout"]) <= 20_000 >= len("".join(ran["displays"]))
    assert (ran["stdout"][:99], ran["stdout"][-99:]) == (whole[:99], whole[-99:])
    assert "cell_output" in ran["stdout"]
    read, offset = "", 0
    while offset is not None:
        page = await book.call("cell_output", cellId=ran["cell"]["id"], offset=offset)
        read, offset = read + page["stdout"], page["nextOffset"]
    assert read == whole


async def test_notebook_execute_stops_at_a_failure_and_exports_its_outputs(server, tmp_path):
    book = await Book.create(server)
    await book.add("n = globals().get('n', 0) + 1\nprint('a'); display(n); print('b'); -n")
    failing, last = await book.add("raise KeyError('\\ud800')"), await book.add("1")
    for restart, value in [(False, "-1"), (False, "-2"), (True, "-1")]:
        ran = await book.call("notebook_execute", restart=restart)
        assert (ran["success"], ran["failedCellId"], len(ran["cells"])) == (False, failing, 2)
        assert ran["cells"][0]["value"] == value
        assert "notice" not in ran["cells"][0]
    assert (await book.call("cell_output", cellId=last))["state"] == "not_run"
    exported = await book.call("notebook_export", path=str(tmp_path / "out.ipynb"))
    notebook = nbformat.reads(exported["ipynb"], 4)
    nbformat.validate(notebook)
    assert [[output.output_type for output in cell.outputs] for cell in notebook.cells] == [
        ["stream", "display_data", "stream", "execute_result"],
        ["error"],
        [],
    ]
    assert [cell.execution_count for cell in notebook.cells] == [1, 2, None]
    opened = await server.call("notebook_open", path=exported["path"])
    assert opened["session"]["title"] == "Test"


async def test_paths_are_refused_over_http(home, tmp_path):
    file = tmp_path / "a.src.md"
    file.write_text('<!-- srcbook:{"language":"python"} -->\n# Private')
    with serve_http(home) as http:
        async with http.connect("ada", "legacy") as server:
            assert "over HTTP" in await server.refused("notebook_open", path=str(file))
            opened = await server.call("notebook_open", content=file.read_text())
            book = Book(server, opened["session"]["sessionId"])
            assert "over HTTP" in await book.refused("notebook_export", path=str(file))


async def test_a_refused_call_changes_nothing(home):
    async with serve(home, node=home / "no-node") as server:
        book = await Book.create(server, "typescript")
        cell_id = await book.add("1")
        text = (await book.call("cell_create", type="markdown", content="a"))["cell"]["id"]
        before = await book.call("notebook_export", format="ipynb")
        for tool, arguments, cause in [
            ("cell_execute", {"cellId": cell_id}, "Install Node"),
            ("cell_create", {"type": "code", "content": "2", "run": True}, "Install Node"),
            ("cell_update", {"cellId": cell_id, "content": "2", "run": True}, "Install Node"),
            ("deps_install", {"packages": ["zod"]}, "Install Node"),
            ("cell_execute", {"cellId": cell_id, "timeout": 3601}, "at most 3600"),
            ("cell_execute", {"cellId": text}, "not code"),
            ("cell_execute", {"cellId": "nope"}, "notebook_open shows"),
            ("cell_stop", {"cellId": "nope"}, "notebook_open shows"),
            ("cell_create", {"type": "code", "content": "", "filename": "a b.ts"}, "Use letters"),
            ("notebook_open", {"content": "x"}, "exactly one"),
        ]:
            assert cause in await book.refused(tool, **arguments)
        assert "not a .src.md" in await server.refused("notebook_open", content="broken")
        assert "No such file" in await server.refused("notebook_open", path=str(home / "a.ipynb"))
        assert await book.call("notebook_export", format="ipynb") == before
        assert (await server.call("notebook_list"))["total"] == 1


async def test_an_export_loses_no_work_unless_told_to(server, tmp_path):
    path = tmp_path / "a.src.md"
    first, second = await Book.create(server), await Book.create(server)
    for _ in range(2):
        await first.add("1")
        await first.call("notebook_export", path=str(path))
    assert "never opened" in await second.refused("notebook_export", path=str(path))
    opened = (await server.call("notebook_open", path=str(path)))["session"]["sessionId"]
    await server.call("notebook_export", sessionId=opened, path=str(path))

    path.write_text(edited := path.read_text() + "\nA person's note.\n")
    assert "has changed" in await first.refused("notebook_export", path=str(path))
    assert path.read_text() == edited
    await second.call("notebook_export", path=str(path), overwrite=True)
    assert path.read_text() != edited
