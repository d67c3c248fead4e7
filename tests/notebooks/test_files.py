"""Files into and out of a notebook's folder, and a notebook as one HTML file."""

import base64
import os
import random

import httpx2
import pytest

from runwright import InvalidInput, LimitExceeded
from runwright.notebooks.model import CellOutput, Display, NewCell
from tests.notebooks.test_dependencies import new_notebook, run
from tests.notebooks.test_toolset import Book
from tests.support.server import serve_http

pytestmark = pytest.mark.anyio

IDS = ("ada", "book")
NOISE = random.Random(1).randbytes(5 * 2**20)


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("home"), body_limit="1MiB") as http:
        headers = {"Authorization": f"Bearer {await http.token('ada')}"}
        async with (
            http.connect("ada") as agent,
            httpx2.AsyncClient(base_url=http.url, headers=headers, timeout=90) as client,
        ):
            yield await Book.create(agent), client


async def test_a_result_names_the_files_that_its_cell_made(served):
    book, _ = served
    await book.run("import os, pathlib")
    assert (await book.call("file_put", path="in/é a.csv", content="1,2\r\n"))["size"] == 5
    made = await book.run(
        "pathlib.Path('out.csv').write_bytes(open('in/é a.csv', 'rb').read() * 2)"
    )
    assert made["files"] == [{"path": "out.csv", "size": 10}]
    assert "files" not in await book.run("open('out.csv').read()")
    assert (await book.call("file_list", path="in"))["files"] == [{"path": "in/é a.csv", "size": 5}]
    assert (await book.call("file_get", path="./out.csv"))["content"] == "1,2\r\n" * 2


async def test_a_result_says_when_its_files_are_not_all(make_app):
    notebooks = make_app().notebooks
    ids = await new_notebook(notebooks, "python")
    make = "for n in range({}): open(f'f{{n}}', 'w').close()"
    assert "50 of the 60 files" in (await run(notebooks, ids, make.format(60))).notice
    assert "nearest 2,000" in (await run(notebooks, ids, make.format(2001))).notice


async def test_text_and_bytes_come_back_whole_in_pages_and_a_picture_as_one(served):
    book, _ = served
    for data in ("aé😀\x1b\n".encode() * 9000, NOISE[:70_000], b""):
        await book.call("file_put", path="f", base64=base64.encodebytes(data).decode())
        read, offset = b"", 0
        while offset is not None:
            result = await book.raw("file_get", path="f", offset=offset)
            assert len(result.content[0].text) < 40_000
            page, offset = result.structured_content, result.structured_content["nextOffset"]
            read += (
                page["content"].encode() if "content" in page else base64.b64decode(page["base64"])
            )
        assert read == data
    await book.call("file_put", path="a.gif", base64="data:image/gif;base64,R0lGODlh")
    assert (await book.raw("file_get", path="a.gif")).content[1].data == "R0lGODlh"
    assert "base64" in await book.refused("file_put", path="f", base64="not base64!")
    assert "exactly one" in await book.refused("file_put", path="f")


async def test_the_routes_stream_past_the_body_limit_and_serve_downloads(served):
    book, client = served
    address = f"/notebooks/{book.id}/files/a%20b/page.html"
    assert (await client.put(address, content=NOISE)).json() == {"size": len(NOISE)}
    got = await client.get(address)
    assert got.content == NOISE
    assert got.headers["content-type"] == "application/octet-stream"
    assert got.headers["content-disposition"].startswith("attachment")
    given = (await book.call("file_get", path="a b/page.html"))["url"]
    assert given == f"{client.base_url}{address}"
    assert "a b/page.html" in (await client.get(f"/notebooks/{book.id}/files")).text
    assert [(await client.delete(address)).status_code for _ in range(2)] == [204, 404]
    assert (await client.get(f"/notebooks/{book.id}/files/..%2F..%2Fx")).status_code == 400


async def test_nothing_that_was_planted_in_the_folder_is_followed(make_app, home, tmp_path):
    notebooks = make_app().notebooks
    await notebooks.create(IDS[0], "a", notebook_id=IDS[1])
    files, work = notebooks.files(*IDS), home / "notebooks" / "book" / "work"
    await files.write("own", b"own")
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("secret")
    (work / "link").symlink_to(outside / "secret")
    (work / "folder").symlink_to(outside)
    os.mkfifo(work / "fifo")
    assert [file.path for file in (await files.list()).files] == ["own"]
    assert (await files.read(f"{work}/own")).data == b"own"
    leaving = [
        "folder/secret",
        "../../../../outside/secret",
        f"{outside}/secret",
        "a\0",
        "",
        "x" * 300,
    ]
    for path in ("link", "fifo", *leaving):
        with pytest.raises(InvalidInput):
            await files.read(path)
    for path in leaving:
        for change in (files.write(path, b"new"), files.delete(path)):
            with pytest.raises(InvalidInput):
                await change
    for path in ("link", "fifo"):
        await files.write(path, b"new")
        assert (await files.read(path)).data == b"new"
    assert [path.read_text() for path in outside.iterdir()] == ["secret"]


async def test_a_workdir_around_the_home_does_not_open_it(make_app, home):
    notebooks = make_app(workdir=home.parent).notebooks
    await notebooks.create(IDS[0], "a", notebook_id=IDS[1])
    files = notebooks.files(*IDS)
    await files.write("own", b"own")
    assert [file.path for file in (await files.list()).files] == ["own"]
    for call in (
        files.read("home/runwright.db"),
        files.write("home/mcp.json", b"{}"),
        files.list("home"),
    ):
        with pytest.raises(InvalidInput, match="runwright's home"):
            await call


async def test_an_upload_that_fails_leaves_the_old_file(make_app, home):
    notebooks = make_app(file_size_limit="3MiB").notebooks
    await notebooks.create(IDS[0], "a", notebook_id=IDS[1])
    await notebooks.files(*IDS).write("f", b"old")
    with pytest.raises(LimitExceeded, match="--file-size-limit"):
        await notebooks.files(*IDS).write("f", NOISE)
    assert [path.read_bytes() for path in (home / "notebooks/book/work").iterdir()] == [b"old"]


async def test_files_reach_the_kernel_from_any_server_of_a_team(make_app, tmp_path, postgres_url):
    first, second, narrow = (
        make_app(home=tmp_path / name, database_url=postgres_url, read_only=name == "c").notebooks
        for name in "abc"
    )
    cell = NewCell(
        id="c",
        type="code",
        content="open('c', 'wb').write(open('a', 'rb').read() + open('b', 'rb').read())",
    )
    await first.create(IDS[0], "a", "python", cells=[cell], notebook_id=IDS[1])
    await first.files(*IDS).write("a", b"a")
    await second.files(*IDS).write("b", NOISE)
    await second.restart(*IDS)
    assert [file.path for file in (await second.execute(*IDS, "c")).files] == ["c"]
    files = narrow.files(*IDS)
    assert (
        b"".join([piece async for piece in files.stream("c", await files.read("c"))])
        == b"a" + NOISE
    )
    with pytest.raises(InvalidInput, match="no --read-only"):
        await files.write("json.py", b"")


async def test_the_html_file_has_the_outputs_and_no_script(make_app, tmp_path):
    notebooks, hostile = make_app().notebooks, "<script>alert(1)</script><img src=http://x/>"
    shown = [{"image/png": 'aGk="><script>'}, {"text/html": f"<b>table</b>{hostile}"}]
    output = CellOutput(stdout=hostile, displays=[Display(data=data) for data in shown])
    cells = [
        NewCell(type="markdown", content=f"*hi*{hostile}"),
        NewCell(type="code", content=hostile, output=output),
    ]
    await notebooks.create(IDS[0], hostile, "python", cells=cells, notebook_id=IDS[1])
    for _ in range(2):
        await notebooks.export_path(*IDS, tmp_path / "a.html")
    html = (tmp_path / "a.html").read_text()
    assert all(
        part in html for part in ("<em>hi</em>", "<b>table</b>", "data:image/png;base64,aGk=")
    )
    assert "<script" not in html and 'src="http' not in html
    (tmp_path / "own.html").write_text("<!doctype html>")
    with pytest.raises(InvalidInput, match="won't be replaced"):
        await notebooks.export_path(*IDS, tmp_path / "own.html")
