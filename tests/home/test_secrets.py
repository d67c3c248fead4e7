"""The home's secrets: how they get in, whom they reach without a restart, and whom they don't."""

import asyncio
import json
import os
import pty
import subprocess
import sys

import pytest

from runwright import AsyncRunwright, InvalidInput, NotFound
from runwright.runs.request import parse_request
from runwright.settings import load_settings
from runwright.settings.secrets import lookup
from runwright.testing import ModelServer
from runwright.testing.composio import ComposioStandIn
from tests.saved.support import YEARLY, save
from tests.support.api import Api
from tests.support.server import RUNWRIGHT, environment, eventually, run_cli, run_cli_here
from tests.tools.support import journaled, puppet, write_config

pytestmark = pytest.mark.anyio

KEY = "tok-4f9Xq27LmZp0"


def piped(home, data, *words, monkeypatch, **settings):
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with open(reading) as stream:
        monkeypatch.setattr(sys, "stdin", stream)
        return run_cli_here(home, "secrets", "set", *words, **settings)


@pytest.fixture
async def client(home):
    async with AsyncRunwright(home=home) as made:
        yield made


def test_a_value_is_the_same_however_it_is_piped(home, monkeypatch):
    texts = [KEY, f"{KEY}\n", f" {KEY} \r\n\r\n", f'"{KEY}"\n', f"\ufeff{KEY}"]
    texts += [f"TOKEN={KEY}\n", f"# Keys\nOTHER=1\nexport TOKEN='{KEY}' # mine\n"]
    for data in [*map(str.encode, texts), f"{KEY}\r\n".encode("utf-16")]:
        (home / "secrets.json").unlink(missing_ok=True)
        ran = piped(home, data, "TOKEN", monkeypatch=monkeypatch)
        assert (ran.returncode, lookup(home, "TOKEN")) == (0, KEY), data
        assert KEY not in ran.stdout + ran.stderr
    assert (home / "secrets.json").stat().st_mode & 0o777 == 0o600
    piped(home, b"-----BEGIN\r\nab==\r\n-----END\r\n", "PEM", monkeypatch=monkeypatch)
    assert lookup(home, "PEM") == "-----BEGIN\nab==\n-----END"

    monkeypatch.setenv("TOKEN", "an old one")
    listed = run_cli_here(home, "secrets", "list", "--json", secret="TOKEN@example.com").stdout
    assert json.loads(listed)[1] == {"name": "TOKEN", "used_by": "--secret", "hides_variable": True}
    assert run_cli_here(home, "secrets", "delete", "TOKEN").returncode == 0
    assert lookup(home, "TOKEN") == "an old one"
    assert "no such secret" in run_cli_here(home, "secrets", "delete", "TOKEN").stderr


def test_a_bad_value_or_name_is_refused_and_not_repeated(home, monkeypatch):
    for data, words, cause in [
        ("\n", ["TOKEN"], "is empty"),
        (f"{KEY}\u200b", ["TOKEN"], "U+200B"),
        (f"OTHER=1\nGH_TOKEN={KEY}", ["TOKEN"], "no line TOKEN="),
        ("", ["TOKEN", KEY], "not an argument"),
        ("", [f"TOKEN={KEY}"], "not an argument"),
        (KEY, ["RUNWRIGHT_MOUNT"], "settings.toml"),
        (KEY, ["runwright_webhook_url"], "must start with http"),
        (KEY, ["TOKEN", "--pass-env", "TOKEN"], "--secret TOKEN@HOST"),
        (f"{KEY}\nmore", ["TOKEN", "--secret", "TOKEN@example.com"], "one line"),
    ]:
        ran = piped(home, data.encode(), *words, monkeypatch=monkeypatch)
        assert ran.returncode == 2 and cause in ran.stderr and KEY not in ran.stderr, words
    assert not (home / "secrets.json").exists()


def test_a_typed_value_is_not_shown(home):
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    command = [*RUNWRIGHT, "secrets", "set", "TOKEN"]
    with subprocess.Popen(command, env=environment(home), start_new_session=True, **streams):
        shown = b""
        for awaited, typed in [(b"shown): ", f"{KEY}\n"), (b"Stored", "")]:
            while awaited not in shown:
                shown += os.read(ours, 1000)
            os.write(ours, typed.encode())
    os.close(ours)
    os.close(theirs)
    assert lookup(home, "TOKEN") == KEY and KEY.encode() not in shown


async def test_a_flag_wins_then_the_secret_then_the_variable(home, client, monkeypatch):
    def key(settings):
        return settings.with_secrets().openrouter_api_key.get_secret_value()

    monkeypatch.setenv("OPENROUTER_API_KEY", "variable")
    await client.secrets.set("OPENROUTER_API_KEY", KEY)
    running = load_settings(home=home)
    assert (key(running), running.source_of("openrouter_api_key")) == (KEY, "secrets")
    assert key(load_settings(home=home, openrouter_api_key="flag")) == "flag"
    assert KEY not in run_cli(home, "settings", "--json").stdout
    await client.secrets.delete("OPENROUTER_API_KEY")
    assert key(running) == "variable" and await client.secrets.list() == []
    with pytest.raises(NotFound):
        await client.secrets.delete("OPENROUTER_API_KEY")


async def test_a_server_gets_a_new_value_and_finishes_its_call(home, make_app, client, monkeypatch):
    monkeypatch.setenv("TOKEN", "from the shell")
    log = home / "log"
    write_config(home, a=puppet(journal=log) | {"env": {"GIVEN": "${TOKEN}"}}, b=puppet())
    tools = make_app(confirm="off").tools.for_user("ada")

    async def ask(server, tool):
        return (await tools.call(server, tool, {}))["data"]

    assert (await ask("a", "environment"))["GIVEN"] == "from the shell"
    other = await ask("b", "pid")
    slow = asyncio.create_task(tools.call("a", "sleep", {"seconds": 2.5}))
    await eventually(lambda: journaled(log, "tools/call")[1:])
    await client.secrets.set("TOKEN", KEY)
    assert (await ask("a", "environment"))["GIVEN"] == KEY
    assert KEY not in str(await ask("b", "environment")) and await ask("b", "pid") == other
    assert (await slow)["outcome"] == "ok"


async def test_a_job_gets_each_new_key_and_no_guest_sees_one(home, make_app, client, tmp_path):
    code = """
        import os
        from sandbox_py import fetch

        async def main(url: str, file: str):
            reply = await fetch(url, headers={"Authorization": "Bearer " + os.environ["TOKEN"]})
            return [reply.status, os.access(file, os.R_OK), dict(os.environ)]
    """
    with Api(KEY) as api:
        app = make_app(secret=[f"TOKEN@{api.host}"], mount=[str(tmp_path)])
        await app.runs.start("service")
        await save(app, "poll", code, uses=[f"host:{api.host}"])
        given = {"url": f"{api.url}/echo", "file": str(home / "secrets.json")}
        made = await app.schedules.create("ada", "poll", YEARLY, given)

        async def fired():
            run_id = await app.schedules.run_now("ada", made.schedule_id)
            return json.loads((await app.runs.wait_or_cancel("ada", run_id)).merged_output)

        first = asyncio.create_task(fired())  # No process has the key yet, so it waits.
        await eventually(lambda: app.saved.history("ada", "poll"))
        await client.secrets.set("TOKEN", "tok-revoked")
        assert (await first)[0] == 401
        await eventually(lambda: not app.runs.router.has_new_offer)
        await client.secrets.set("TOKEN", KEY)
        status, can_read, variables = await fired()
    assert (status, can_read) == (200, False) and KEY not in str(variables)
    assert (await app.schedules.get("ada", made.schedule_id)).notice is None
    with pytest.raises(InvalidInput, match="guest code never sees"):
        make_app(pass_env=["TOKEN"])


async def test_the_providers_keys_need_no_restart(make_app, client):
    with ModelServer(lambda _request: "An answer") as models, ComposioStandIn() as composio:
        app = make_app(
            openrouter_base_url=models.url,
            composio_base_url=composio.url,
        )
        assert await app.tools.for_user("ada").servers() == []
        await client.secrets.set("COMPOSIO_API_KEY", "revoked-key")
        assert app.runs.router.rights.composio_api_key
        with pytest.raises(Exception, match="Check COMPOSIO_API_KEY"):
            await app.tools.providers.is_connected("ada", "slack")
        await client.secrets.set("COMPOSIO_API_KEY", composio.api_key)
        states = {each.name: each.state for each in await app.tools.for_user("ada").servers()}
        assert states["slack"] == "signed_out"

        app = make_app(openrouter_base_url=models.url)
        for key, status in [("sk-revoked", "failed"), (models.api_key, "completed")]:
            await client.secrets.set("OPENROUTER_API_KEY", key)
            run = await app.runs.create("ada", parse_request("Ask", {"mode": "single"}), here=True)
            assert (await app.runs.wait_or_cancel("ada", run.run_id)).status == status


async def test_an_http_server_and_notifications_get_a_new_value(home, make_app, client):
    with Api(KEY) as api:
        write_config(home, remote={"url": api.url, "headers": {"X-Key": "${TOKEN}"}})
        app = make_app(user="ada")
        await app.runs.start("service")
        await save(
            app, "tell", "from sandbox_py import job\nasync def main(): await job.notify('Hi')"
        )
        for value in ("first", "second"):
            await client.secrets.set("TOKEN", value)
            await client.secrets.set("RUNWRIGHT_NOTIFY", f"json://{api.host}/{value}")
            api.reset()
            await app.tools.for_user("ada").call("remote", "any", {})
            assert {each.headers["X-Key"] for each in api.seen} - {None} == {value}
            await app.tools.for_user("ada").call("saved", "tell", {})
            await eventually(lambda at=f"/{value}": any(s.target.startswith(at) for s in api.seen))


async def test_runs_go_on_while_a_key_comes_and_goes(make_app, client):
    with Api() as api:
        app = make_app(secret=["TOKEN@example.com"], allow_host=[api.host])
        await app.runs.start("service")
        code = "from sandbox_py import fetch\nasync def main(url: str): await fetch(url)"
        await save(app, "get", code, uses=[f"host:{api.host}"])
        slow = await app.saved.start("ada", "get", {"url": f"{api.url}/hold"})
        await eventually(lambda: api.seen)
        for change in (client.secrets.set("TOKEN", KEY), client.secrets.delete("TOKEN")):
            await change
            await eventually(lambda: not app.runs.router.has_new_offer)
            quick = await app.saved.start("ada", "get", {"url": f"{api.url}/rates"})
            assert await app.runs.wait("ada", quick) == "completed"
        api.go_on.set()
        assert await app.runs.wait("ada", slow) == "completed"
    assert [each.target for each in api.seen] == ["/hold", "/rates", "/rates"]
