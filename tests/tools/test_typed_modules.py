"""Servers' modules in TypeScript, their declarations, and how both languages follow a server."""

import json
import shutil
import subprocess

import pytest

from runwright.app import App
from runwright.notebooks.model import NewCell
from runwright.settings import load_settings
from tests.saved.support import run, save
from tests.support.cells import run_python, run_script
from tests.support.npm import program
from tests.support.server import run_cli
from tests.tools.support import journaled, puppet, write_config

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not shutil.which("node"), reason="no Node")]

HOSTILE = '"*/ export const pwned = 1; /* `${x}` \\\u2028// @ts-nocheck\n'
TEXT = {"type": "string"}
SEND = {
    "name": "send-email",
    "inputSchema": {
        "properties": {
            "from": TEXT,
            "Api-Version": {"type": "integer"},
            "tone": {"enum": ["warm", HOSTILE]},
            "to": {"type": "array", "items": {"type": "object", "properties": {"name": TEXT}}},
        },
        "required": ["from"],
    },
    "outputSchema": {"type": "object", "properties": {"tool": TEXT}, "required": ["tool"]},
}
ODD = {
    "name": HOSTILE,
    "description": HOSTILE,
    "inputSchema": {"properties": {HOSTILE: {"description": HOSTILE}}},
}
TOOLS = [SEND, ODD, "fail", "learn", {"name": "new", "inputSchema": {"properties": {}}}]
IMPORT = 'import { my_mail as mail } from "runwright/servers";\n'


@pytest.fixture(scope="module")
async def app(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "tools.json").write_text(json.dumps(TOOLS))
    servers = {
        "my-mail": puppet(tools_file=home / "tools.json", journal=home / "log"),
        "delete": puppet(tools=["echo"]),
    }
    write_config(home, **servers)
    async with App(load_settings(home=home, confirm="off")) as shared:
        yield shared


async def script(app, code, notebook="ts"):
    async def sources(name):
        return IMPORT + code if name == "cell.ts" else None

    return await run_script(app.sandbox, notebook, "cell.ts", sources, broker=app.broker("ada"))


def sent(app):
    return len(journaled(app.settings.home / "log", "tools/call"))


async def test_a_function_sends_exact_names(app):
    code = """
        import { delete as other } from "runwright/servers";
        const pending = mail.send_email({ from: "é", Api_Version: 2, tone: undefined });
        const listed = [Object.keys(mail).length, "fail" in mail, "nope" in mail];
        const same = await mail["send-email"]({ from: "é", "Api-Version": 2 });
        const { provider, data } = await pending;
        console.log(JSON.stringify([provider, data, same.data, listed]));
        console.log(await other, (await other.echo()).successful);
    """
    ran = await script(app, code)
    first, second = ran.stdout.splitlines()
    data = {"tool": "send-email", "arguments": {"from": "é", "Api-Version": 2}}
    assert json.loads(first) == ["my-mail", data, data, [len(TOOLS), True, False]]
    assert (second, ran.stderr) == ("[delete: echo] true", "")


async def test_maps_sets_and_bytes_keep_their_content_at_any_depth(app):
    code = """
        import { delete as other } from "runwright/servers";
        const inner = [new Set([1]), new Float64Array([2]), new Date(0), Buffer.from([255])];
        const { data } = await other.echo({ a: [[[[new Map([["b", inner]])]]]] });
        console.log(JSON.stringify(data.arguments.a[0][0][0][0]));
    """
    inner = [[1], [2], "1970-01-01T00:00:00.000Z", {"base64": "/w=="}]
    assert json.loads((await script(app, code)).stdout) == {"b": inner}


@pytest.mark.parametrize(
    ("code", "cause", "calls"),
    [
        ("await mail.fail()", "my_mail.fail failed: no such order", 1),
        ("(await mail.fail()).data", "my_mail.fail failed: no such order", 1),
        ("await mail.fail(); await mail.new()", "my_mail.new was not sent", 1),
        ("mail.new()", "my_mail.new was called without await", 1),
        ("await mail.send_email({})", "'from' is a required property", 0),
        ("await mail.send_email({ from: 'a', too: [] })", "no argument 'too'. Signature: my_", 0),
        ("await mail.send_email('a')", "takes one object", 0),
        ("await mail.send_email({ from: Promise.resolve('a') })", "Await it first", 0),
        ("await mail.send_email({ from: new Blob(['a']) })", "Give its bytes", 0),
        ("const a = {}; a.from = a; await mail.send_email(a)", "contains itself", 0),
        ("await mail.send_mail({})", "Did you mean 'send-email'", 0),
        ("import { nope } from 'runwright/servers'; nope", "The servers are: my_mail, delete", 0),
    ],
)
async def test_a_mistake_is_loud_and_names_its_line(app, code, cause, calls):
    before = sent(app)
    ran = await script(app, code)
    assert ran.exit_code == 1 and cause in ran.stderr and "cell.ts:2" in ran.stderr, ran.stderr
    assert sent(app) - before == calls


async def test_tsc_accepts_the_declarations_and_catches_mistakes(app, tmp_path):
    printed = run_cli(app.settings.home, "tools", "declarations", user="ada").stdout
    (tmp_path / "runwright.d.ts").write_text(printed)
    right = f"""
        import {{ callTool, ToolError }} from "runwright";
        import {{ delete as other }} from "runwright/servers";
        const sent = await mail.send_email({{ from: "a", to: [{{ name: "b" }}], tone: "warm" }});
        sent.data.tool.toUpperCase(), sent.successful, new ToolError("").outcome;
        await mail.send_email({{ from: "a", "Api-Version": 1, tone: {json.dumps(HOSTILE)} }});
        (await other.echo({{ any: 1 }})).data.thing, await mail.new(), await callTool("a", "b");
    """
    wrong = [
        "mail.send_email();",
        "mail.send_email({ from: 1 });",
        "mail.send_email({ from: 'a', too: [] });",
        "mail.send_email({ from: 'a', tone: 'cold' });",
        "mail.send_email({ from: 'a', to: [{ name: 1 }] });",
        "(await mail.send_email({ from: 'a' })).data.tool.toFixed();",
        "mail.new({ a: 1 });",
        "mail.nope();",
        "import { pwned } from 'runwright/servers';",
    ]
    (tmp_path / "right.mts").write_text(IMPORT + right)
    (tmp_path / "wrong.mts").write_text(IMPORT + "\n".join(wrong))
    options = {"strict": True, "noEmit": True, "module": "nodenext", "target": "es2022"}
    (tmp_path / "tsconfig.json").write_text(json.dumps({"compilerOptions": options}))
    ran = subprocess.run(program("typescript"), cwd=tmp_path, capture_output=True, text=True)
    places = {line.partition(",")[0] for line in ran.stdout.splitlines() if ": error" in line}
    assert places == {f"wrong.mts({at + 2}" for at in range(len(wrong))}, ran.stdout + ran.stderr


async def test_a_saved_notebook_uses_the_functions_that_it_names(app):
    code = IMPORT + "if (!(await mail.new()).successful) await mail.fail();"
    cells = [NewCell(type="code", filename="a.ts", content=code)]
    notebook = await app.notebooks.create("ada", "Job", "typescript", cells=cells)
    await save(app, "job", await app.saved.notebook_as_file("ada", notebook.id))
    assert (await run(app, "job")).status == "completed"


async def test_modules_follow_their_server(app):
    async def cell(code):
        ran = await run_python(app.sandbox, "py", code, broker=app.broker("ada"))
        return ran.stdout + ran.stderr

    async def change(name, *fields, announce=False):
        schema = {"properties": dict.fromkeys(fields, TEXT)} if fields else None
        arguments = {"name": name, "schema": schema, "announce": announce}
        assert (await app.tools.for_user("ada").call("my-mail", "learn", arguments))["successful"]

    assert await cell("from sandbox_py.servers import my_mail as mail") == ""
    await change("late", "a")
    assert "{'a': '1'}" in await cell("late = mail.late\nprint((await late('1'))['data'])")
    await change("late", "b", "a", announce=True)
    assert "{'b': '1'}" in await cell("print((await late('1'))['data'])")
    await change("late", "c")
    assert "{'c': '1'}" in await cell("print((await late(c='1'))['data'])")
    await change("late", "d")
    assert (await script(app, "await mail.late({ d: '1' })")).exit_code == 0

    await change("late", announce=True)
    assert await cell("print('late' in dir(mail), hasattr(mail, 'late'))") == "False False\n"
    assert await cell("print((await late(c='1'))['error_code'])") == "not_found\n"
    within = "await mail.learn({ name: 'later' }); await mail.later(); console.log('later' in mail)"
    assert (await script(app, within)).stdout == "true\n"


async def test_the_link_that_an_older_release_left_is_replaced(app, tmp_path):
    packages = app.sandbox.workspace("old").sources / "node_modules"
    packages.mkdir(parents=True)
    (packages / "runwright").symlink_to(tmp_path)
    assert (await script(app, "await mail.new()", "old")).exit_code == 0
    assert list(tmp_path.iterdir()) == []


async def test_a_function_in_a_variable_outlives_its_kernel(app):
    async def cell(code):
        return await run_python(app.sandbox, "kept", code, broker=app.broker("ada"))

    await cell("from sandbox_py.servers import my_mail\nnew = my_mail.new")
    await cell("import os")
    assert (await cell("os._exit(1)")).lost == []
    assert (await cell("(await new())['tool'], new is my_mail.new")).value == "('new', True)"
