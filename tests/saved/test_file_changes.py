"""Neither a retry nor a replay repeats a change to a mounted file unasked."""

import pytest

from runwright.notebooks.model import NewCell
from tests.alerts.support import fire
from tests.approvals.support import answer, waiting
from tests.saved.support import YEARLY, save, settled

pytestmark = pytest.mark.anyio

HEAD = """\
import logging, os, sqlite3, subprocess
from pathlib import Path
from sandbox_py import call_tool, each, fetch, once
from sandbox_py.servers import shop

def append(name="log"):
    with Path(OUT, str(name)).open("a") as file:
        file.write("x")
"""


@pytest.fixture
def out(tmp_path):
    (folder := tmp_path / "out").mkdir()
    return folder


def head(out):
    return f"{HEAD}\nOUT = Path({str(out)!r})\n"


async def test_only_a_change_that_would_be_repeated_ends_the_retries(make_app, shop, api, out):
    app = make_app(allow_host=[api.host], mount=[f"{out}:rw"], confirm="writes")
    (out / "old").write_text("x")
    (out / "db").touch()
    repeated = [
        "append()",
        "(OUT / 'new').write_text('head'); append('new')",
        "(OUT / 'old').write_text((OUT / 'old').read_text() + 'x')",
        "(OUT / 'tmp').write_text((OUT / 'old').read_text()); os.replace(OUT / 'tmp', OUT / 'old')",
        "open(OUT / 'old', 'r+').close()",
        "os.symlink(OUT, 'link'); open('link/log', 'ab').close()",
        "sqlite3.connect(OUT / 'db')",
        "subprocess.run(f'echo x >> {OUT}/log', shell=True)",
        "await once('note', append)",
        "await each([1], lambda n: append() or fetch(URL))",
        "append(); await each([2], append)",
        "(await call_tool('saved', 'inner'))['data']",
    ]
    safe = [
        "(OUT / 'old').read_text(); (OUT / 'flag').touch()",
        "for _ in 'ab': (OUT / 'report').write_text('x'); (OUT / 'report').read_text()",
        "open('own', 'a').close(); subprocess.run(['true']); sqlite3.connect(':memory:')",
        "sqlite3.connect(f'file:{OUT}/db?mode=ro', uri=True)",
        "logging.basicConfig(filename=OUT / 'job.log'); logging.error('x')",
        "await each([3], append)",
    ]
    await save(app, "inner", f"{head(out)}def main(): append()")
    code = f"{head(out)}URL = '{api.url}/flaky'\nasync def main(case: int):\n"
    cases = list(enumerate(repeated + safe))
    code += "".join(f"    if case == {at}:\n        {line}\n" for at, line in cases)
    await save(app, "job", f"{code}    await fetch(URL)", uses=["saved.inner", f"host:{api.host}"])
    for at, line in cases:
        made = await app.schedules.create("ada", "job", YEARLY, {"case": at})
        await fire(app, made)
        failed = await settled(app, made, 1)
        assert "503" in failed.problem, line
        assert (failed.retry_at is None) == (line in repeated), line
        assert (f"repeat its change to {out}" in failed.problem) == (line in repeated), line


@pytest.mark.parametrize(
    ("language", "filename", "code"),
    [
        ("python", "a.py", "open('DIR/log', 'a').write('x')\nraise TimeoutError"),
        (
            "typescript",
            "a.ts",
            "(await import('node:fs')).appendFileSync('DIR/log', 'x'); throw Error('ETIMEDOUT')",
        ),
    ],
    ids=["python", "typescript"],
)
async def test_a_notebook_that_appends_is_not_retried(make_app, out, language, filename, code):
    app = make_app(mount=[f"{out}:rw"])
    cells = [NewCell(type="code", filename=filename, content=code.replace("DIR", str(out)))]
    notebook = await app.notebooks.create("ada", "job", language, cells=cells)
    await save(app, "job", await app.saved.notebook_as_file("ada", notebook.id))
    await fire(app, made := await app.schedules.create("ada", "job", YEARLY))
    failed = await settled(app, made, 1)
    assert failed.retry_at is None and "repeat its change" in failed.problem


@pytest.mark.parametrize("goes_on", [True, False])
async def test_a_replay_that_would_repeat_an_append_is_asked(make_app, shop, out, goes_on):
    settings = {"mount": [f"{out}:rw"], "confirm": "writes"}
    app = make_app(**settings)
    await save(app, "job", f"{head(out)}async def main(): append(); await shop.post('#a', 'hi')")
    made = await app.schedules.create("ada", "job", YEARLY)
    run_id = await app.schedules.run_now("ada", made.schedule_id)
    await app.runs.start("service")
    (mail,) = await waiting(app)
    await app.aclose()

    await answer(app := make_app(**settings), mail)
    await app.runs.start("service")
    (asked,) = await waiting(app)
    assert (asked.name, asked.within) == ("runwright.replay", "job@1")
    assert asked.arguments["file"] == str(out / "log") and (out / "log").read_text() == "x"
    (out / "log").unlink()
    await answer(app, asked, approve=goes_on)
    assert await app.runs.wait("ada", run_id) == ("completed" if goes_on else "failed")
    assert shop.posts == ["hi"] * goes_on and (await settled(app, made, 1)).problem is None
    assert [each.read_text() for each in out.iterdir()] == ["x"] * goes_on
