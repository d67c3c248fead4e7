"""The service, under a stand-in for its manager, which starts it from the file that we write."""

import contextlib
import json
import os
import plistlib
import shutil
import socket
import sqlite3
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from runwright.settings import load_settings
from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS, RUNWRIGHT, environment, eventually, run_cli
from tests.tools.support import write_config

pytestmark = pytest.mark.anyio


@pytest.fixture
def home(tmp_path):
    return tmp_path / 'Ada\'s 100% "odd" $home é'


@pytest.fixture
def shell(home, tmp_path, monkeypatch):
    """Gives a function that puts a manager's programs on PATH, and returns the variables."""
    (programs := tmp_path / "bin").mkdir()
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    variables = {"HOME": str(tmp_path), "PATH": f"{programs}:.:{os.environ['PATH']}"}

    def offer(*names):
        for name in names:
            stand_in = f"'{sys.executable}' -IS '{Path(__file__).with_name('manager.py')}'"
            (programs / name).write_text(f'#!/bin/sh\nexec {stand_in} {name} "$@"\n')
            (programs / name).chmod(0o755)
        return variables

    yield offer
    assert run_cli(home, "service", "uninstall", env=variables).returncode == 0


def status(home, env=None):
    return json.loads(run_cli(home, "service", "status", "--json", env=env).stdout)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="no systemd-analyze")
async def test_install_under_systemd(home, shell, tmp_path):
    write_config(home, shop={"command": "shop", "env": {"TOKEN": "${SHOP_TOKEN}"}})
    (home / "settings.toml").write_text("# Mine\nmount = []\nread-only = true\n")
    (data := tmp_path / "data").mkdir()
    env = shell("systemctl", "loginctl") | {"SHOP_TOKEN": "KEY-1", "RUNWRIGHT_CONFIRM": "all"}
    env["HTTPS_PROXY"] = "http://ada:KEY-2@127.0.0.1:9"
    assert "service install" in run_cli(home, "service", "status", env=env).stdout
    flags = ["--mount", "data:rw", "--port", free_port(), "--openrouter-api-key", "KEY-3"]
    ran = run_cli(home, "service", "install", *flags, env=env, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    for advice in ("secrets set SHOP_TOKEN", "with --confirm", "HTTPS_PROXY", "enable-linger"):
        assert advice in ran.stderr

    settings, found = load_settings(home=home), status(home, env)
    assert (settings.mount, settings.read_only) == ([f"{data}:rw"], True)
    assert settings.source_of("openrouter_api_key") == "secrets"
    unit, file = Path(found["file"]).read_text(), (home / "settings.toml").read_text()
    assert "KEY-" not in unit + file + ran.stdout + ran.stderr and file.startswith("# Mine")
    assert f'"PATH={tmp_path}/bin:/' in unit and "\nOOMPolicy=continue\n" in unit
    verify = ["systemd-analyze", "verify", "--man=no", found["file"]]
    checked = subprocess.run(verify, capture_output=True, text=True)
    assert checked.returncode == 0 and found["name"] not in checked.stdout + checked.stderr

    link = run_cli(home, "web", "--no-browser").stdout.strip()
    assert link.startswith(f"http://127.0.0.1:{settings.port}/signin?link=")
    assert httpx2.get(link, trust_env=False, timeout=PATIENCE_SECONDS).status_code in (200, 303)
    (tmp_path / "hook.py").write_text("def main(): return 'handled'")
    run_cli(home, "tools", "save", tmp_path / "hook.py")
    added = run_cli(home, "schedules", "add", "hook", "--webhook", "token", "--json")
    hook = json.loads(added.stdout)
    key = {"Authorization": f"Bearer {hook['secret']}"}
    assert httpx2.post(
        hook["url"], headers=key, trust_env=False, timeout=PATIENCE_SECONDS
    ).is_success
    await eventually(lambda: "completed" in run_cli(home, "runs", "list").stdout)

    other = run_cli(tmp_path / "other", "service", "install", env=env, port=settings.port)
    assert "Choose another --host or --port" in other.stderr
    assert status(tmp_path / "other", env)["name"] != found["name"]
    run_cli(home, "service", "uninstall", env=env)
    assert status(home, env) == found | {"file": None, "running": None, "warning": None}


def test_a_service_that_does_not_come_up_shows_its_log(home, shell):
    env = shell("systemctl", "loginctl")
    url = f"sqlite:///{home}/no/such.db"
    refused = run_cli(home, "service", "install", env=env, port=0, database_url=url)
    assert "secrets set RUNWRIGHT_DATABASE_URL" in refused.stderr and not status(home, env)["file"]
    ran = run_cli(home, "service", "install", "--database-url", url, env=env, port=0)
    assert ran.returncode == 1 and "didn't come up" in ran.stderr and "unable to open" in ran.stderr
    (home / "settings.toml").write_text("broken")
    shown = run_cli(home, "service", "status", env=env)
    assert shown.returncode == 1 and "unable to open" in shown.stdout


def test_install_under_launchd(home, shell, tmp_path):
    env = shell("launchctl")
    assert run_cli(home, "service", "install", "--port", 0, env=env).returncode == 0
    first = status(home, env)
    assert run_cli(home, "service", "install", env=env).returncode == 0
    assert status(home, env)["running"]["pid"] != first["running"]["pid"]
    agent = plistlib.loads(Path(first["file"]).read_bytes())
    assert (agent["ProcessType"], agent["KeepAlive"]) == ("Interactive", True)


@pytest.mark.parametrize("change", ["settings have changed: read_only", "migrated", "upgraded"])
async def test_it_ends_cleanly_when_it_is_out_of_date(change, home, tmp_path):
    (command := tmp_path / "command.py").write_text("from runwright.cli.main import main\nmain()")
    log, taken = tmp_path / "log", socket.create_server(("127.0.0.1", 0))
    env = environment(home, port=taken.getsockname()[1] if change == "migrated" else 0)
    program = [sys.executable, command] if change == "upgraded" else RUNWRIGHT
    with taken, log.open("w") as output:
        process = subprocess.Popen([*program, "service", "run"], env=env, stderr=output)
        try:
            awaited = "Jobs still run. Can't listen" if change == "migrated" else "Serving the page"
            await eventually(lambda: awaited in log.read_text())
            if change == "upgraded":
                command.unlink()
            elif change == "migrated":
                with contextlib.closing(sqlite3.connect(home / "runwright.db")) as db, db:
                    db.execute("UPDATE alembic_version SET version_num = '9999'")
            else:
                (home / "settings.toml").write_text("read_only = yes")
                await eventually(lambda: "keeps its old settings" in log.read_text())
                (home / "settings.toml").write_text("read_only = true")
            await eventually(lambda: process.poll() is not None)
        finally:
            process.kill()
    assert process.wait() == 0 and change in log.read_text().partition("Restarting, since")[2]


async def test_a_service_that_could_not_write_its_record_tries_again(home, tmp_path):
    (obstacle := home / "service.json.lock").mkdir(parents=True)
    with (log := tmp_path / "log").open("w") as output:
        command = [*RUNWRIGHT, "service", "run"]
        with subprocess.Popen(command, env=environment(home, port=0), stderr=output) as process:
            try:
                await eventually(lambda: "Jobs still run" in log.read_text())
                obstacle.rmdir()
                await eventually(lambda: "Serving the page" in log.read_text())
            finally:
                process.kill()
