"""What a backup has and lacks, and which archives and homes a restore refuses."""

import contextlib
import gzip
import io
import json
import os
import sqlite3
import tarfile
import threading

import pytest

from runwright import AsyncRunwright, Conflict, InvalidInput, Runwright
from runwright.settings import load_settings
from runwright.settings.secrets import lookup
from runwright.store.tokens import Tokens
from runwright.testing import ModelServer
from tests.support.server import run_cli, run_cli_here, serve
from tests.support.templates import postgres_database
from tests.tools.support import write_config

pytestmark = pytest.mark.anyio


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_a_backup_of_a_live_server_restores(home, database_url, tmp_path, request):
    file, new_home = tmp_path / "home.tar.gz", tmp_path / "new home"
    models = ModelServer(lambda _request: "An answer")
    with models, contextlib.ExitStack() as stack:
        async with serve(home, database_url=database_url, env=models.env) as session:
            created = await session.call("notebook_create", title="Kept", language="python")
            cell = {"type": "code", "run": True}
            notebook = {"sessionId": created["session"]["sessionId"]}
            source = "print(open('data.txt', 'w', buffering=1).write('a line\\n'))"
            ran = await session.call("cell_create", **notebook, **cell, content=source)
            run = await session.call("smartspawn_run_create", task="Ask", mode="single")
            await session.call("smartspawn_run_result", run_id=run["run_id"], wait_seconds=60)
            made = run_cli(home, "backup", file, database_url=database_url)
            assert made.returncode == 0, made.stderr
            assert "is in use" in run_cli(home, "restore", file, "--replace").stderr
            await session.call("notebook_delete", **notebook)

        if database_url:
            assert (
                "has data" in run_cli(new_home, "restore", file, database_url=database_url).stderr
            )
            template = request.getfixturevalue("postgres_template")
            database_url = stack.enter_context(postgres_database(template))
        restored = run_cli(new_home, "restore", file, database_url=database_url)
        assert restored.returncode == 0, restored.stderr
        async with serve(new_home, database_url=database_url, env=models.env) as session:
            stored = await session.call("cell_output", **notebook, cellId=ran["cell"]["id"])
            source = "print(open('data.txt').read(), end='')"
            read = await session.call("cell_create", **notebook, **cell, content=source)
            merged = {"run_id": run["run_id"], "node_id": "merged"}
            answer = await session.call("smartspawn_artifact_get", **merged)
            again = await session.call("smartspawn_run_create", task="Ask", mode="single")
            await session.call("smartspawn_run_result", run_id=again["run_id"], wait_seconds=60)
    assert (stored["stdout"], read["stdout"]) == ("7\n", "a line\n")
    assert answer["content"] == "An answer"


async def test_keys_are_left_out_unless_asked_for(home, make_app, tmp_path):
    local = {"command": "x", "args": ["--api-key", "KEY-1", "--db=pg://a:KEY-2@h/d", "plain"]}
    local["env"] = {"GITHUB_PAT": "KEY-3", "KEY_FILE": "/etc/key", "TOKEN": "${TOKEN}"}
    remote = {"url": "https://h/mcp", "headers": {"Authorization": "Bearer KEY-4"}}
    write_config(home, local=local, remote=remote)
    (home / "settings.toml").write_text(
        '# Mine\nread-only = true\nOPENROUTER_API_KEY = "KEY-5"\n# notify = "KEY-8"\n'
    )
    (home / "oauth").mkdir()
    for name in ("oauth/tokens", ".env", "mcp.json.bak"):
        (home / name).write_text("KEY-6")
    token = (await Tokens(make_app().db).create("ada")).token
    async with AsyncRunwright(home=home) as client:
        await client.secrets.set("TOKEN", "KEY-7")
        await client.saved.save("hook", "def main(): ...")
        hook = await client.schedules.create("hook", webhook="github")
        plain = await client.backup(tmp_path / "plain")
        whole = await client.backup(tmp_path / "whole", secrets=True)
    content = gzip.decompress(plain.file.read_bytes())
    assert b"KEY-" not in content and hook.secret.encode() not in content
    assert hook.secret.encode() in gzip.decompress(whole.file.read_bytes())
    assert whole.file.stat().st_mode & 0o777 == 0o600

    for made in (plain, whole):
        new = made.file.with_suffix(".home")
        async with AsyncRunwright(home=new) as client:
            await client.secrets.set("REMOTE_HEADERS_AUTHORIZATION", "newer")
            lacks = "\n".join((await client.restore(made.file)).left_out)
        assert lookup(new, "REMOTE_HEADERS_AUTHORIZATION") == "newer" and "REMOTE" not in lacks
        assert load_settings(home=new).read_only and "# Mine" in (new / "settings.toml").read_text()
        assert bool(await Tokens(make_app(home=new).db).verify(token)) == made.has_secrets
        assert (lookup(new, "TOKEN") == "KEY-7") == (new / "oauth").exists() == made.has_secrets
        names = ("set TOKEN", "OPENROUTER_API_KEY", "LOCAL_GITHUB_PAT", "login", hook.schedule_id)
        assert [name in lacks for name in names] == [not made.has_secrets] * len(names)
    kept = json.loads((tmp_path / "plain.home/mcp.json").read_text())["mcpServers"]["local"]
    assert kept["args"] == ["--api-key", "${LOCAL_ARGS_1}", "${LOCAL_ARGS_2}", "plain"]
    assert kept["env"] == local["env"] | {"GITHUB_PAT": "${LOCAL_GITHUB_PAT}"}


def test_files_and_rows_are_whole_while_others_write(home, tmp_path):
    (work := home / "notebooks/n/work").mkdir(parents=True)
    (tmp_path / "outside").write_text("not of the home")
    (work / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(work / "pipe")
    (work / "empty").mkdir()
    (script := work / "r\udce9sumé.sh").write_bytes(os.urandom(9_000_000))
    script.chmod(0o755)
    has_ended = threading.Event()
    with Runwright(home=home) as client:
        client.saved.save("first", "def main(): ...")

        def write():
            with contextlib.closing(sqlite3.connect(home / "runwright.db", timeout=60)) as db:
                while not has_ended.wait(0.001):
                    with db:
                        db.execute("UPDATE saved_owners SET revision = revision + 1")
                        db.execute("UPDATE saved_tools SET version = version + 1")
                    (work / "busy").write_bytes(os.urandom(50_000))

        (writer := threading.Thread(target=write)).start()
        try:
            client.backup(tmp_path / "backup")
        finally:
            has_ended.set()
            writer.join()
    assert b"not of the home" not in gzip.decompress((tmp_path / "backup").read_bytes())
    assert run_cli_here(tmp_path / "new", "restore", tmp_path / "backup").returncode == 0
    copy = tmp_path / "new/notebooks/n/work"
    assert (copy / script.name).read_bytes() == script.read_bytes()
    assert os.access(copy / script.name, os.X_OK)
    assert (copy / "link").is_symlink() and (copy / "empty").is_dir()
    with contextlib.closing(sqlite3.connect(tmp_path / "new/runwright.db")) as db:
        assert db.execute(
            "SELECT revision - version FROM saved_owners, saved_tools"
        ).fetchall() == [(0,)]


def repacked(file, changes, *extra):
    packed = io.BytesIO()
    with (
        tarfile.open(file) as old,
        tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as new,
    ):
        for member in old:
            data = changes.get(member.name, lambda same: same)(old.extractfile(member).read())
            member.size = len(data)
            new.addfile(member, io.BytesIO(data))
        for name, kind, target in extra:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, str(target)
            new.addfile(member)
    return packed.getvalue()


def test_a_bad_archive_or_place_is_refused_and_nothing_is_lost(home, tmp_path):
    good, bad, outside = tmp_path / "good", tmp_path / "bad", tmp_path / "outside"
    outside.mkdir()
    assert "no database" in run_cli_here(home, "backup", good).stderr
    with Runwright(home=home) as client:
        client.saved.save("old", "def main(): ...")
        client.backup(good)
        client.backup(good)
        client.saved.save("newer", "def main(): ...")
        bad.write_text("My thesis")
        for place, cause in [(bad, "not a backup"), (home / "x", "lost"), (bad / "x", "no folder")]:
            with pytest.raises(InvalidInput, match=cause):
                client.backup(place)
        with pytest.raises(Conflict, match="in use"):
            client.restore(good, replace=True)

    def newer_schema(data):
        bad.write_bytes(data)
        with contextlib.closing(sqlite3.connect(bad)) as db, db:
            db.execute("UPDATE alembic_version SET version_num = '9999'")
        return bad.read_bytes()

    data, before, file, link = good.read_bytes(), files_in(home), tarfile.REGTYPE, tarfile.SYMTYPE
    newer = {"runwright-backup.json": lambda text: text.replace(b'"format": 1', b'"format": 2')}
    for content, cause in [
        (b"", "not a backup"),
        (gzip.compress(b"words"), "not a backup"),
        (data[: len(data) // 2], "cut short"),
        (data[:-3], "cut short"),
        (repacked(good, newer), "newer runwright"),
        (repacked(good, {"runwright.db": newer_schema}), "newer runwright"),
        (repacked(good, {"runwright.db": lambda _: b"no database" * 99}), "can't be opened"),
        (repacked(good, {}, ("files/../../../outside/x", file, "")), "no place"),
        (repacked(good, {}, (f"{outside}/x", file, "")), "no place"),
        (repacked(good, {}, ("files/a/b", tarfile.LNKTYPE, good)), "no place"),
        (repacked(good, {}, ("files/a/b", link, outside), ("files/a/b/x", file, "")), "damaged"),
    ]:
        bad.write_bytes(content)
        for target in (home, tmp_path / "new"):
            ran = run_cli_here(target, "restore", bad, "--replace")
            assert ran.returncode == 2 and cause in ran.stderr, ran.stderr
    assert "--replace" in run_cli_here(home, "restore", good).stderr
    assert files_in(home) == before and not files_in(outside) and not (tmp_path / "new").exists()

    replaced = json.loads(run_cli_here(home, "restore", good, "--replace", "--json").stdout)
    for folder, names in [(home, ["old"]), (replaced["replaced"], ["newer", "old"])]:
        with Runwright(home=folder) as client:
            assert sorted(each.name for each in client.saved.list()) == names
