import asyncio
import json

import pytest

from runwright import InvalidInput
from runwright.notebooks import dependencies
from runwright.notebooks.model import NewCell

pytestmark = pytest.mark.anyio


async def new_notebook(notebooks, language, **files):
    cells = [NewCell(type="code", filename=name, content=text) for name, text in files.items()]
    return "me", (await notebooks.create("me", "Packages", language, cells=cells)).id


async def run(notebooks, ids, content):
    cell = await notebooks.add_cell(*ids, NewCell(type="code", content=content))
    return await notebooks.execute(*ids, cell.id, 120)


async def test_pypi_packages_by_cell_tool_and_magic_for_that_notebook_alone(make_app):
    notebooks = make_app().notebooks
    ids = await new_notebook(notebooks, "python", **{"requirements.txt": "inflection==0.5.0 # why"})
    assert (
        await run(notebooks, ids, "import inflection; inflection.__version__")
    ).value == "'0.5.0'"
    assert await notebooks.install(*ids, ["roman==4.2"]) == ["inflection==0.5.0", "roman==4.2"]
    assert (await run(notebooks, ids, "import roman; roman.toRoman(4)")).value == "'IV'"
    magic = await run(notebooks, ids, "%pip install -q toolz==1.0.0\nimport toolz")
    assert magic.success, magic.stderr
    with pytest.raises(InvalidInput, match="install failed"):
        await notebooks.install(*ids, ["roman==0.0.404"])
    listed = await notebooks.file(*ids, "requirements.txt")
    assert listed.content == "inflection==0.5.0 # why\nroman==4.2\ntoolz==1.0.0"
    assert "roman==4.2\n" in (await notebooks.execute(*ids, listed.id)).stdout
    other = await new_notebook(notebooks, "python")
    assert (await run(notebooks, other, "import roman")).error.name == "ModuleNotFoundError"


async def test_npm_packages_by_tool_and_cell_for_that_notebook_alone(make_app):
    notebooks = make_app().notebooks
    ids = await new_notebook(notebooks, "typescript")
    assert await notebooks.install(*ids, ["is-number"]) == ["is-number@7.0.0"]
    listed = await notebooks.file(*ids, "package.json")
    assert json.loads(listed.content)["dependencies"] == {"is-number": "^7.0.0"}
    version = "import p from 'is-number/package.json' with {type: 'json'}; console.log(p.version)"
    assert (await run(notebooks, ids, version)).stdout == "7.0.0\n"
    await notebooks.update_cell(*ids, listed.id, listed.content.replace("^7", "6"))
    assert (await run(notebooks, ids, version)).stdout == "6.0.0\n"
    other = await new_notebook(notebooks, "typescript")
    assert "is-number" in (await run(notebooks, other, "import 'is-number'")).stderr


async def test_a_cell_can_be_stopped_while_its_packages_install(make_app, monkeypatch):
    asked = asyncio.Event()
    connections = []

    def never_answer(_reader, writer):
        connections.append(writer)
        asked.set()

    async with await asyncio.start_server(never_answer, "127.0.0.1") as registry:
        port = registry.sockets[0].getsockname()[1]
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{port}")
        notebooks = make_app().notebooks
        ids = await new_notebook(notebooks, "python", **{"requirements.txt": "slow", "a.py": "1"})
        cell = await notebooks.file(*ids, "a.py")
        running = asyncio.create_task(notebooks.execute(*ids, cell.id))
        await asked.wait()
        await notebooks.stop(*ids, cell.id)
        assert (await running).stopped
        for connection in connections:
            connection.close()


def test_lists_as_people_write_them():
    requirements = "\ufeff# tools\r\n\r\n  Pandas >= 2  # tables\r\nrich[jupyter]\r\n"
    assert dependencies.listed("requirements.txt", requirements) == ["Pandas>=2", "rich[jupyter]"]
    manifest = '\ufeff{"dependencies": {"a": ">=1 <2",}, // why\r\n"devDependencies": {"@b/c": ""}}'
    assert dependencies.listed("package.json", manifest) == ["@b/c", "a@>=1 <2"]


def test_adding_replaces_a_version_but_a_bare_name_keeps_it():
    added = dependencies.extended("requirements.txt", "A_b==1 # x\nc==1", ["a-B==2", "c", "d"])
    assert added == "a-B==2 # x\nc==1\nd"
    manifest = '{"name": "n", "devDependencies": {"a": "1", "b": "1"}}'
    assert json.loads(dependencies.extended("package.json", manifest, ["a@2", "b", "c@3"])) == {
        "name": "n",
        "devDependencies": {"a": "2", "b": "1"},
        "dependencies": {"c": "3"},
    }


@pytest.mark.parametrize(
    ("filename", "content", "cause"),
    [
        ("requirements.txt", "a\n-e .", "line 2: '-e .' is not a package"),
        ("package.json", '{"dependencies": {"a": "file:../b"}}', "not a package of npm"),
        ("package.json", '{"dependencies": ["a"]}', 'write "dependencies" like'),
        ("package.json", "{\n'a'", "not valid JSON.*line 2"),
    ],
)
def test_a_broken_list_gets_its_cause(filename, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        dependencies.listed(filename, content)
