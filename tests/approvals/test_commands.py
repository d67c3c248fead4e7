"""The commands, and the prompt on a terminal."""

import asyncio
import contextlib
import json
import os
import pty
import subprocess

import pytest

from runwright.testing import ModelServer
from tests.approvals.support import GATHERING, answer, call, post, source, waiting
from tests.planner.support import finish, tool
from tests.support.server import RUNWRIGHT, environment, eventually, run_cli_here

pytestmark = pytest.mark.anyio

HEADER = '<!-- srcbook:{"language":"python"} -->'
HIDING = "pay\u202e\x1b[2K\u200b\U000e0041\ufe0f\x7f\x9b é 日本"
SHOWN = r'"pay\u202e\u001b[2K\u200b\udb40\udc41\ufe0f\u007f\u009b é 日本"'


@pytest.fixture
def cli(home, monkeypatch):
    # Only the main thread can handle signals, and it is busy with the calls that wait.
    monkeypatch.setattr(asyncio.SelectorEventLoop, "add_signal_handler", lambda *_: None)

    async def run(*arguments, **settings):
        return await asyncio.to_thread(run_cli_here, home, *arguments, user="ada", **settings)

    return run


async def test_calls_are_listed_whole_and_answered_together(app, shop, cli):
    texts = [HIDING, "x" * 5000, "def f():\n    pass\r\n  channel: #b"]
    calls = [call(app, channel="#a", text=text) for text in texts]
    await waiting(app, 3)
    listed = json.loads((await cli("approvals", "list", "--json")).stdout)
    ids = [next(e["id"] for e in listed if e["arguments"]["text"] == text) for text in texts]
    assert {(each["server"], each["tool"]) for each in listed} == {("shop", "post")}
    printed = (await cli("approvals", "list")).stdout
    assert SHOWN in printed and texts[1] in printed and json.loads(SHOWN) == HIDING
    assert "text:\n    | def f():\n    |     pass<U+000D>\n    |   channel: #b" in printed

    assert (await cli("approvals", "approve", ids[0], "nope")).returncode == 2
    assert (await cli("approvals", "approve", *ids[:2])).returncode == 0
    late = await cli("approvals", "deny", *ids[1:], "--reason", "Enough")
    assert late.returncode == 1 and "approved already (command)" in late.stderr
    assert "Enough" in (await asyncio.gather(*calls))[2]["error"]
    assert sorted(shop.posts) == texts[:2]
    await app.tools.for_user("ada").calls()
    assert f"ada (command)  {ids[0]}" in (await cli("tools", "history")).stdout
    assert 'Denied by ada (command)\nReason: "Enough"' in (
        (await cli("approvals", "show", ids[2])).stdout
    )


async def test_an_edit_makes_a_rule_that_is_listed_and_revoked(app, shop, cli):
    sending = call(app)
    (asked,) = await waiting(app)
    for bad, cause in [("{", "not JSON"), ("[]", "no JSON object"), ("{}", "required")]:
        refused = await cli("approvals", "approve", asked.id, "--arguments", bad)
        assert refused.returncode == 2 and cause in refused.stderr
    edited = '\ufeff{"channel": "#b", "text": "edited"}'
    await cli("approvals", "approve", asked.id, "--arguments", edited, "--fixed", "channel")
    await asyncio.gather(sending, call(app, channel="#b", text="by rule"))
    assert sorted(shop.posts) == ["by rule", "edited"]
    assert 'shop.post with {"channel": "#b"}' in (await cli("approvals", "rules")).stdout
    (rule,) = json.loads((await cli("approvals", "rules", "--json")).stdout)
    assert (await cli("approvals", "revoke", rule["id"])).returncode == 0
    assert await app.approvals.rules("ada") == []


@pytest.mark.parametrize(("confirm", "status"), [("off", "warning"), ("writes", "ok")])
async def test_doctor_says_when_writes_go_out_unasked(shop, cli, confirm, status):
    checks = json.loads((await cli("doctor", "--json", confirm=confirm)).stdout)["checks"]
    (check,) = [each for each in checks if each["name"] == "approvals"]
    assert check["status"] == status and ("4 tool(s)" in check["detail"]) == (confirm == "off")


async def test_doctor_says_when_code_can_edit_the_config(cli, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (config := folder / "mcp.json").write_text('{"mcpServers": {}}')
    printed = (await cli("doctor", mcp_config=config, workdir=folder)).stdout
    assert f"Code can edit {config}" in printed


class Terminal:
    def __init__(self, descriptor, process):
        self.process = process
        self.screen = ""
        self._descriptor = descriptor

    async def read_until(self, text):
        def has_come():
            has_ended = self.process.poll() is not None
            with contextlib.suppress(OSError):
                self.screen += os.read(self._descriptor, 1 << 16).decode(errors="replace")
            assert text in self.screen or not has_ended, self.screen
            return text in self.screen

        await eventually(has_come)
        shown, _, self.screen = self.screen.partition(text)
        return shown

    async def reply(self, prompt, line):
        shown = await self.read_until(prompt)
        os.write(self._descriptor, f"{line}\n".encode())
        return shown


@contextlib.contextmanager
def terminal(home, *arguments, program=RUNWRIGHT, exit_code=0, **settings):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    variables = environment(home, user="ada", confirm="writes", **settings)
    with subprocess.Popen([*program, *arguments], env=variables, **streams) as process:
        try:
            yield Terminal(ours, process)
            assert process.wait(90) == exit_code
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


async def test_run_asks_at_the_terminal(app, shop, home):
    code = source(f"""
        async def chatter():
            await asyncio.sleep(0.1)
            while True:
                print('', end='.' * 3, flush=True)
                await asyncio.sleep(0.05)
        talking = asyncio.create_task(chatter())
        await asyncio.gather({post("one")}, {post("two")})
        talking.cancel()
        await {post("elsewhere")}
        for _ in range(3): await {post("loop")}
        print((await {post("last")})['error'])
    """)
    notebook = home / "posts.src.md"
    notebook.write_text(f"{HEADER}\n\n# Posts\n\n###### posts.py\n\n```python\n{code}\n```\n")
    with terminal(home, "run", notebook, program=GATHERING) as tty:
        await tty.read_until("2 calls of shop.post wait")
        shown = await tty.reply("more: ", "")
        assert '"one"' in shown and '"two"' in shown
        assert "..." not in await tty.reply("more: ", "o")
        await tty.reply("more: ", "e")
        await tty.reply("JSON: ", '{"text": 5}')
        assert "don't fit" in await tty.reply("more: ", "e")
        await tty.reply("JSON: ", '{"text": "edited"}')
        await tty.reply("more: ", "n")
        assert "elsewhere" in await tty.read_until("more: ")
        await answer(app, *await waiting(app))
        assert "No longer waiting" in await tty.reply("more: ", "y 2")
        await tty.reply("more: ", "n Not now")
        await tty.read_until("Denied by the user: Not now")
    assert shop.posts == ["edited", "elsewhere", "loop", "loop", "loop"]


async def test_do_asks_at_the_terminal(app, shop, home):
    with ModelServer(lambda _request: finish()) as model:
        model.queue(*(tool("shop", "post", channel="#a", text=text) for text in (HIDING, "two")))
        with terminal(home, "do", "Post", tool_search="keyword", **model.settings) as tty:
            assert SHOWN in await tty.reply("more: ", "a channel")
            await tty.read_until("Steps 3/")
    assert shop.posts == [HIDING, "two"]
    assert (await app.tools.for_user("ada").calls())[-1].approved_via == "terminal"
