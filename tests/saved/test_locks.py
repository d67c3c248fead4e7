"""A saved version keeps its packages' versions, against registries on loopback."""

import asyncio
import itertools
import json
import shutil
import subprocess
import sys

import pytest
from sqlalchemy import select, update

from runwright import InvalidInput
from runwright.notebooks import dependencies
from runwright.notebooks.model import NewCell
from runwright.sandbox.packages.shared import install_shared
from runwright.store.tables.saved import saved_versions
from tests.sandbox.test_packages import npm_from_the_real_registry, registry, tarball  # noqa: F401
from tests.saved.support import call, data, run, save
from tests.support.server import RUNWRIGHT, environment

pytestmark = pytest.mark.anyio

MAIN = "import price\n\ndef main():\n    return price.cents\n"


def tool(*header):
    return "".join(f"# {line}\n" for line in ["/// script", *header, "///"]) + MAIN


TOOL = tool('dependencies = ["price"]')


@pytest.fixture
def index(registry):  # noqa: F811
    """`price` takes its value from `rate`, which tools don't name."""
    registry.add_wheel("price", {"price.py": "from rate import cents"}, requires="rate")
    registry.add_wheel("rate", {"rate.py": "cents = 100"}, "1.post1")
    return registry


def release(index, version="2", source="cents = 10_000"):
    index.add_wheel("rate", {"rate.py": source}, version)


@pytest.fixture
def fresh_app(make_app, tmp_path, monkeypatch):
    """Builds apps on one home, each with empty caches of Python packages, as on a new machine."""
    numbers = itertools.count()

    def make(**settings):
        folder = tmp_path / f"cache{next(numbers)}"
        monkeypatch.setenv("UV_CACHE_DIR", str(folder / "uv"))
        return make_app(cache_dir=folder, tool_search="keyword", **settings)

    return make


async def stored(app):
    query = select(saved_versions.c.definition).order_by(saved_versions.c.version)
    return await app.db.read(lambda db: db.scalars(query).all())


async def drop_locks(app, **changes):
    """Leaves the one version as 0.2.0 stored it."""
    (text,) = await stored(app)
    kept = {k: v for k, v in json.loads(text).items() if k not in ("locks", "requires_python")}
    change = update(saved_versions).values(definition=json.dumps(kept | changes))
    await app.db.write(lambda db: db.execute(change))


async def notebook(app, sources, language="python"):
    cells = [NewCell(type="code", filename=name, content=text) for name, text in sources.items()]
    made = await app.notebooks.create("ada", "Prices", language, cells=cells)
    return await app.saved.notebook_as_file("ada", made.id)


async def test_only_an_upgrade_changes_a_tools_packages(fresh_app, index, database_url):
    await save(fresh_app(database_url=database_url), "cost", TOOL)
    release(index)
    app = fresh_app(database_url=database_url)
    assert await data(app, "cost") == 100
    again = await save(app, "cost", TOOL)
    assert again.version == 1 and "runwright tools upgrade cost" in again.notes[0]

    index.add_wheel("other", {"other.py": ""})
    assert (await save(app, "cost", tool('dependencies = ["price", "other"]'))).version == 2
    assert await data(app, "cost") == 100
    await save(app, "new", TOOL)
    assert await data(app, "new") == 10_000

    upgraded = await app.saved.upgrade("ada", "cost")
    assert (upgraded.version, upgraded.removed, upgraded.added) == (
        3,
        ["rate==1.post1"],
        ["rate==2"],
    )
    assert await data(app, "cost") == 10_000
    assert (await app.saved.upgrade("ada", "cost")).version == 3

    await save(app, "cost", (await app.saved.get("ada", "cost", 1)).code)
    assert (await run(app, "cost")).data["result"] == 100

    release(index, "3", "raise ImportError('broken release')")
    with pytest.raises(InvalidInput, match="broken release"):
        await app.saved.upgrade("ada", "cost")
    assert (await app.saved.get("ada", "cost")).version == 4


async def test_a_yanked_release_still_serves_and_a_deleted_one_fails_by_name(fresh_app, index):
    await save(fresh_app(), "cost", TOOL)
    index._pages["/simple/rate/"] = index._pages["/simple/rate/"].replace(b"<a", b"<a data-yanked")
    release(index)
    assert await data(fresh_app(), "cost") == 100

    del index._pages["/simple/rate/"]
    release(index)
    app = fresh_app()
    error = (await call(app, "cost"))["error"]
    assert "rate==1.post1" in error and "runwright tools upgrade" in error
    await app.saved.upgrade("ada", "cost")
    assert await data(app, "cost") == 10_000


async def test_the_command_upgrades_and_no_lock_has_an_address(fresh_app, index, home, tmp_path):
    (config := tmp_path / "uv.toml").write_text("[pip]\nemit-index-url = true\nuniversal = true\n")
    (file := tmp_path / "cost.py").write_text(TOOL)
    env = environment(home) | {"UV_CONFIG_FILE": str(config), "RUNWRIGHT_CACHE_DIR": str(tmp_path)}

    def tools(*words):
        return subprocess.check_output([*RUNWRIGHT, "tools", *words], env=env, text=True)

    tools("save", file)
    release(index)
    assert tools("upgrade", "cost") == "Saved version 2 of cost.\n- rate==1.post1\n+ rate==2\n"
    for text in await stored(fresh_app()):
        assert "hunter2" not in text and "127.0.0.1" not in text


async def test_a_version_without_a_lock_keeps_what_it_had_installed(fresh_app, index, database_url):
    await save(fresh_app(database_url=database_url), "cost", TOOL)
    app = fresh_app(database_url=database_url)
    ignored = tool('dependencies = ["price"]', 'requires-python = "<3"', "tool.uv.offline = true")
    await drop_locks(app, code=ignored)
    await install_shared(app.settings, ["price"], None, "Its packages")
    release(index)

    pages = dict(index._pages)
    index._pages.clear()
    shutil.rmtree(app.settings.cache_dir / "uv")
    assert await asyncio.gather(data(app, "cost"), data(app, "cost")) == [100, 100]
    index._pages.update(pages)
    assert await data(fresh_app(database_url=database_url), "cost") == 100
    (version,) = await app.saved.versions("ada", "cost")
    assert [lock.versions for lock in version.locks] == [["price==1", "rate==1.post1"]]


@pytest.mark.parametrize(
    "sources",
    [{"requirements.txt": "price"}, {"install.py": "if True:\n    %pip install -q price"}],
    ids=["listed", "%pip"],
)
async def test_a_python_notebook(fresh_app, index, sources):
    app = fresh_app()
    code = await notebook(app, sources | {"main.py": "import price\nprice.cents"})
    await save(app, "cost", code)
    before = await stored(app)
    assert (await app.saved.test("ada", "cost")).result == 100 and await stored(app) == before
    assert await data(app, "cost") == 100
    release(index)
    app = fresh_app()
    await save(app, "cost", code, description="A new version")
    assert await data(app, "cost") == 100
    assert (await app.saved.upgrade("ada", "cost")).added == ["rate==2"]
    assert await data(app, "cost") == 10_000


def publish(index, name, version, source, **fields):
    manifest = {"name": name, "version": version, **fields}
    files = {"package/package.json": json.dumps(manifest), "package/index.js": source}
    index._pages[path := f"/token-s3cret/{name}-{version}.tgz"] = tarball(files)
    versions = json.loads(index._pages.get(f"/{name}", "{}")).get("versions", {})
    versions[version] = manifest | {"dist": {"tarball": index.url + path}}
    listing = {"name": name, "dist-tags": {"latest": version}, "versions": versions}
    index._pages[f"/{name}"] = json.dumps(listing).encode()


async def test_a_javascript_notebook(app, index, tmp_path):
    again = "module.exports = require('rate')"
    publish(index, "price", "1.0.0", again, dependencies={"rate": "latest"})
    publish(index, "rate", "1.0.0", "module.exports = 100")
    manifest = json.dumps({"dependencies": {"price": "^1"}})
    sources = {"package.json": manifest, "main.cjs": "console.log(require('price'))"}
    await save(app, "cost", await notebook(app, sources, "javascript"))
    publish(index, "price", "1.1.0", f"{again} + 1", dependencies={"rate": "latest"})
    publish(index, "rate", "1.1.0", "module.exports = 10000")
    shutil.rmtree(tmp_path / "npm")
    assert await data(app, "cost") == 100

    assert (await app.saved.upgrade("ada", "cost")).added == ["price@1.1.0", "rate@1.1.0"]
    assert await data(app, "cost") == 10_001
    for text in await stored(app):
        assert "s3cret" not in text and "127.0.0.1" not in text


async def test_a_header_is_followed_or_refused(fresh_app, index):
    app = fresh_app()
    for line, cause in [
        ('tool.uv.sources.price = {path = "../price"}', "sources.*publish the package"),
        ('tool.uv.exclude-newer = "2020-01-01T00:00:00Z"', "exclude-newer.*pin versions"),
        ('tool.uv.override-dependencies = ["rate<1"]', "override-dependencies.*pin versions"),
        ('tool.uv.index = [{url = "https://me:hunter2@example.com"}]', "index.*uv.toml"),
        ("tool.uv.no-binary = true", "no-binary.*uv.toml"),
        ('tool.pdm.source = [{name = "ours"}]', r"\[tool.pdm\].*Remove"),
        ('tool.runright.uses = ["a.b"]', r"\[tool.runright\].*\[tool.runwright\]"),
        ('requires-python = ">=4"', "requires Python >=4.*--python"),
        ('requires-python = "3.11"', "write requires-python"),
        ("requires-python = 3.11", "write requires-python"),
    ]:
        with pytest.raises(InvalidInput, match=cause) as refusal:
            await save(app, "cost", tool('dependencies = ["price"]', line))
        assert "hunter2" not in str(refusal.value)
    for opening in ("#/// script", "# /// pyproject", "# /// Script"):
        with pytest.raises(InvalidInput, match="Write `# /// script`"):
            await save(app, "cost", TOOL.replace("# /// script", opening))
    with pytest.raises(InvalidInput, match=r"script block in a\.py.*requirements\.txt"):
        await save(app, "cost", await notebook(app, {"a.py": TOOL}))

    fitting = f'requires-python = "==3.{sys.version_info.minor}.*"'
    await save(app, "cost", tool('dependencies = ["price"]', fitting, "tool.ruff.line-length = 9"))
    assert await data(app, "cost") == 100


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("overrides", {"rate": "1"}),
        ("resolutions", {"rate": "1"}),
        ("optionalDependencies", {"rate": "1"}),
        ("peerDependencies", {"rate": "1"}),
        ("dependancies", {"rate": "1"}),
        ("workspaces", ["a"]),
        ("imports", {"#a": "./a.js"}),
        ("type", "commonjs"),
        ("scripts", {"postinstall": "patch-package"}),
    ],
)
def test_a_field_of_package_json_that_would_be_ignored_is_refused(field, value):
    harmless = {"name": "n", "type": "module", "scripts": {"test": "jest"}, "overrides": {}}
    assert dependencies.listed("package.json", json.dumps(harmless)) == []
    with pytest.raises(InvalidInput, match=f'"{field}" in package.json. (Remove|Write)'):
        dependencies.listed("package.json", json.dumps(harmless | {field: value}))


async def test_a_stored_notebook_runs_with_a_field_that_is_now_refused(app, index):
    publish(index, "price", "1.0.0", "module.exports = 100")
    manifest = '{"dependencies": {"price": ""}, "name": {"a": "1"}}'
    sources = {"package.json": manifest, "main.cjs": "console.log(require('price'))"}
    code = await notebook(app, sources, "javascript")
    await save(app, "cost", code)
    await drop_locks(app, code=code.replace('"name"', '"overrides"'))
    assert await data(app, "cost") == 100
    assert (await app.saved.get("ada", "cost")).locks[0].versions == ["price@1.0.0"]
