"""What a saved tool works with: hosts, packages and models."""

import pytest

from runwright.notebooks.model import NewCell
from runwright.testing import ModelServer
from tests.sandbox.test_packages import registry  # noqa: F401
from tests.saved.support import YEARLY, call, data, run, save
from tests.support.api import Api

pytestmark = pytest.mark.anyio

GET = """
    from sandbox_py import fetch

    async def main(url: str) -> int:
        return (await fetch(url)).status
    """


async def test_it_reaches_only_the_hosts_of_its_example(make_app):
    with Api() as used, Api() as other:
        app = make_app(allow_host=[used.host, other.host])
        assert (await save(app, "get", GET, example={"url": used.url})).uses == [
            f"host:{used.host}"
        ]
        assert (await run(app, "get", url=used.url)).status == "completed"
        assert not (await call(app, "get", url=other.url))["successful"]
        assert (await run(app, "get", url=other.url)).status == "failed"

        await save(app, "get", GET, uses=[other.url])
        narrow = make_app(allow_host=[used.host])
        assert not (await call(narrow, "get", url=other.url))["successful"]
        assert (len(used.seen), other.connections) == (2, 0)
        assert await data(app, "get", url=other.url) and len(other.seen) == 1


async def test_its_packages_are_its_own(make_app, registry, tmp_path):  # noqa: F811
    registry.add_wheel("tiny", {"tiny.py": "size = 1"})
    app = make_app(cache_dir=tmp_path / "cache")
    code = "def main():\n    import tiny\n    return tiny.size"
    await save(app, "with", f'# /// script\n# dependencies = ["tiny"]\n# ///\n{code}')
    await save(app, "without", code)
    assert await data(app, "with") == 1
    assert "No module named 'tiny'" in (await call(app, "without"))["error"]

    sources = {"requirements.txt": "tiny", "main.py": "import tiny\ntiny.size"}
    cells = [NewCell(type="code", filename=name, content=text) for name, text in sources.items()]
    notebook = await app.notebooks.create("ada", "Sizes", "python", cells=cells)
    await save(app, "book", await app.saved.notebook_as_file("ada", notebook.id))
    assert await data(app, "book") == 1


async def test_a_firing_spawns_within_its_budget(make_app):
    with ModelServer(lambda _request: "Paris") as models:
        app = make_app(**models.settings)
        code = "from sandbox_py import spawn\nasync def main():\n    return await spawn('Capital?')"
        await save(app, "ask", code)
        results = []
        for budget in (0, None):
            made = await app.schedules.create("ada", "ask", YEARLY, max_usd=budget)
            run_id = await app.schedules.run_now("ada", made.schedule_id)
            results.append(await app.runs.wait_or_cancel("ada", run_id))
        poor, rich = results
        assert poor.status == "failed" and "budget" in poor.error.lower()
        assert rich.merged_output == "Paris" and rich.cost.billed > 0 and len(models.requests) == 1
