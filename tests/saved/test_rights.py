"""A job keeps the rights that it was given. New settings narrow it, and never stop it unseen."""

import contextlib
import json
import os
import subprocess
import textwrap

import pytest

from runwright import AsyncRunwright, InvalidInput
from runwright.testing import ModelServer
from tests.approvals.support import Shop
from tests.sandbox.conftest import jail  # noqa: F401
from tests.saved.support import ended_runs
from tests.saved.test_schedules import webhook  # noqa: F401
from tests.support.api import Api
from tests.support.server import RUNWRIGHT, environment, eventually, run_cli, serve
from tests.tools.support import write_config

pytestmark = pytest.mark.anyio

DAILY = "0 9 * * *"
POST = "from sandbox_py.servers import shop\nasync def main(): await shop.post('#a', 'hi')"
LIST = "import glob\ndef main(folder: str): return sorted(glob.glob(folder + '/*'))"


@pytest.fixture
def clock(clock):
    """It starts at noon, so that only `next_day` brings a tick."""
    clock.set(clock.now().replace(hour=12))
    return clock


@pytest.fixture
async def client(home):
    """Makes clients that only set work up and look at it."""
    async with contextlib.AsyncExitStack() as stack:

        async def make(**settings):
            made = AsyncRunwright(**{"home": home, "serve_runs": False} | settings)
            return await stack.enter_async_context(made)

        yield make


@contextlib.asynccontextmanager
async def worker(home, env=None, **settings):
    variables = environment(home, env, drain_timeout=0, **settings)
    with (
        (log := home / "worker.log").open("w") as stderr,
        subprocess.Popen([*RUNWRIGHT, "worker"], env=variables, stderr=stderr) as process,
    ):
        try:
            await eventually(lambda: "Serving runs" in log.read_text())
            yield log
        finally:
            process.terminate()


async def next_day(clock, person, name, status=("completed", "failed")):
    """The firing of the next day, once it has that status."""
    before = len(await person.saved.history(name))
    clock.advance(days=1)

    async def fired():
        runs = await person.saved.history(name)
        return len(runs) > before and runs[0].status in status and runs[0]

    return await eventually(fired)


async def test_a_schedule_goes_on_when_lines_are_added_to_the_settings(
    client, home, shop, clock, tmp_path
):
    (data := tmp_path / "data").mkdir()
    (data / "new.csv").touch()
    person = await client()
    await person.saved.save("post", POST)
    await person.saved.save("peek", f"import os\ndef main(): return os.path.exists({str(data)!r})")
    post = await person.schedules.create("post", DAILY, timezone="UTC")
    await person.schedules.create("peek", DAILY, timezone="UTC")
    lines = f'mount = ["{data}"]\nread_only_tools = ["db.*"]\nworkdir = "{tmp_path}/data"\n'
    (home / "settings.toml").write_text(lines + 'deny_tools = ["shop.delete*"]')
    async with worker(home):
        assert (await next_day(clock, person, "post")).status == "completed"
        assert (await ended_runs(person._app, "peek", 1, person.user))[0].summary == "false"
        assert [each.notice for each in await person.schedules.list()] == [None, None]

    sent = len(shop.posts)
    (home / "settings.toml").write_text('deny_tools = ["shop.post"]')
    async with worker(home):
        failed = await next_day(clock, person, "post", ["failed"])
    assert "shop.post is refused by --deny-tools" in failed.summary and len(shop.posts) == sent
    assert f"runwright schedules edit {post.schedule_id}" in failed.error


async def test_a_job_that_lost_a_folder_fails_by_name_until_it_is_given_todays(
    client, home, clock, tmp_path
):
    (old := tmp_path / "old").mkdir()
    (old / "a.csv").touch()
    person = await client(mount=[old])
    await person.saved.save("list", LIST)
    made = await person.schedules.create("list", DAILY, {"folder": str(old)}, timezone="UTC")
    new = old.rename(tmp_path / "new")
    async with worker(home, mount=new) as log:
        failed = await next_day(clock, person, "list")
        assert failed.status == "failed" and f"needs --mount {old}" in failed.summary
        assert f"made with --mount {old}" in log.read_text()
        assert f"made with --mount {old}" in run_cli(home, "doctor", mount=new).stdout

        arguments = json.dumps({"folder": str(new)})
        edit = ["schedules", "edit", made.schedule_id, "--arguments", arguments, "--mount", new]
        assert run_cli(home, *edit).returncode == 0
        assert "was saved without it" in (await next_day(clock, person, "list")).summary
        assert (await (await client(mount=[new])).saved.save("list", LIST)).version == 2
        assert json.loads((await next_day(clock, person, "list")).summary) == [f"{new}/a.csv"]


async def test_a_job_sees_a_folder_that_is_replaced_or_deleted(client, tmp_path, jail):  # noqa: F811
    (folder := tmp_path / "in").mkdir()
    person = await client(mount=[folder], sandbox=jail)
    await person.saved.save("list", LIST)

    async def listed():
        return await person.saved.call("list", {"folder": str(folder)})

    assert (await listed())["data"] == []
    folder.rename(tmp_path / "old")
    folder.mkdir()
    (file := folder / "new.csv").touch()
    assert [(await listed())["data"] for _ in range(2)] == [[str(file)]] * 2
    folder.rename(tmp_path / "older")
    assert f"{folder} doesn't exist" in (await listed())["error"]


async def test_a_process_that_lacks_a_secret_leaves_the_job_to_one_that_has_it(
    client,
    home,
    clock,
    webhook,  # noqa: F811
):
    url, told = webhook
    with Api("the-secret-key") as api:
        settings = {"secret": f"API_KEY@{api.host}", "webhook_url": url}
        person = await client(**settings)
        code = f"""
            import os
            from sandbox_py import fetch
            async def main():
                key = {{"X-Key": os.environ["API_KEY"]}}
                return (await fetch("{api.url}/rates", headers=key)).status
        """
        await person.saved.save("rates", textwrap.dedent(code))
        await person.schedules.create("rates", DAILY, timezone="UTC")
        async with serve(home, env=clock.env, **settings):
            waiting = await next_day(clock, person, "rates", ["queued"])
            await eventually(lambda: told)
            assert (told[0]["event"], told[0]["run_id"]) == ("schedule_unserved", waiting.run_id)
            assert "API_KEY" in (await person.schedules.list())[0].notice

            async with worker(home, {"API_KEY": api.key}, **settings):
                assert (await person.runs.wait(waiting.run_id, 60)).summary == "200"
                for _ in range(3):
                    assert (await next_day(clock, person, "rates")).summary == "200"
    assert len(told) == 1


async def test_a_job_with_another_config_waits_until_it_is_moved(client, home, clock, tmp_path):
    shop = Shop(tmp_path / "elsewhere")
    person = await client(mcp_config=tmp_path / "elsewhere" / "mcp.json")
    await person.saved.save("post", POST)
    made = await person.schedules.create("post", DAILY, timezone="UTC")
    write_config(home, shop=shop.entry)
    async with worker(home) as log:
        waiting = await next_day(clock, person, "post", ["queued"])
        await eventually(lambda: f"Run {waiting.run_id} can't start" in log.read_text())
        listed = run_cli(home, "schedules", "list").stderr
        assert "--mcp-config" in listed and f"schedules edit {made.schedule_id}" in listed
        await (await client()).schedules.edit(made.schedule_id)
        assert (await person.runs.wait(waiting.run_id, 60)).status == "completed"
    assert shop.posts == ["hi"]


async def test_a_jobs_text_never_goes_to_another_provider(client, home, clock):
    hidden = (
        "import sandbox_py\nasync def main(): await getattr(sandbox_py, 'spa' + 'wn')('private')"
    )
    with ModelServer() as own, ModelServer() as other:
        person = await client(**own.settings)
        await person.saved.save("hidden", hidden)
        await person.schedules.create("hidden", DAILY, timezone="UTC")
        async with worker(home, other.env):
            assert "another model provider" in (await next_day(clock, person, "hidden")).summary
        assert not other.requests


async def test_uses_limits_the_mounts(client, tmp_path, jail):  # noqa: F811
    for name in ("data/in", "data/out", "data/private", "outside"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").write_text(name)
    data = tmp_path / "data"
    code = """
        def main(root: str, names: list[str]):
            def attempt(name, mode):
                try:
                    return bool(open(f"/{root}/{name}/file", mode))
                except OSError:
                    return False
            return [[attempt(name, mode) for mode in "ra"] for name in names]
    """
    person = await client(mount=[f"{data}:rw"], sandbox=jail)
    uses = [f"mount:{data}/in", f"mount:{data}/out:rw", f"mount:{tmp_path}/outside"]
    await person.saved.save("probe", textwrap.dedent(code), uses=uses)
    arguments = {"root": str(data)[1:], "names": ["in", "out", "private", "../outside"]}
    seen = (await person.saved.call("probe", arguments))["data"]
    assert seen == [[True, False], [True, True], [False, False], [False, False]]
    with pytest.raises(InvalidInput, match="starts with / or ~"):
        await person.saved.save("probe", textwrap.dedent(code), uses=["mount:data"])

    (data / "in").rename(data / "was-in")
    os.symlink(tmp_path / "outside", data / "in")
    later = await client(mount=[f"{data}:rw"], sandbox=jail)
    assert "has become a link" in (await later.saved.call("probe", arguments))["error"]
