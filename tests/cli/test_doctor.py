import json
import sys

import pytest

from runwright.sandbox.jails import bubblewrap
from runwright.testing import Answer, ModelServer
from runwright.testing.composio import SCHEMAS, ComposioStandIn
from tests.models.strict import LISTS
from tests.support import npm
from tests.support.server import run_cli


def test_missing_extras_are_warnings_with_a_fix(home, tmp_path):
    clash = tmp_path / "mcp_agent-1.dist-info"
    clash.mkdir()
    (clash / "METADATA").write_text("Name: mcp-agent\nVersion: 1")
    ran = run_cli(home, "doctor", node="/no/node", env={"PYTHONPATH": str(tmp_path)})
    assert ran.returncode == 0
    for text in ("is in use", "runwright.db", "Install Node", "OPENROUTER_API_KEY", "mcp-agent is"):
        assert text in ran.stdout


def test_a_server_that_does_not_start_or_a_missing_jail_fails(home):
    home.mkdir()
    command, *args = npm.program("@modelcontextprotocol/server-memory")
    servers = {"memory": {"command": command, "args": args}, "broken": {"command": "/no/program"}}
    (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    ran = run_cli(
        home, "doctor", "--json", sandbox="seatbelt" if "linux" in sys.platform else "landlock"
    )
    report = json.loads(ran.stdout)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert (ran.returncode, report["ok"]) == (1, False)
    expected = {"npm": "ok", "sandbox": "failed", "server memory": "ok", "server broken": "failed"}
    assert expected.items() <= statuses.items()


@pytest.mark.skipif(sys.platform != "linux", reason="needs bubblewrap")
def test_the_fix_for_bubblewrap_names_what_stops_it(tmp_path, monkeypatch):
    switch, mark = tmp_path / "apparmor", tmp_path / "dockerenv"
    monkeypatch.setattr(bubblewrap, "APPARMOR_SWITCH", switch)
    monkeypatch.setattr(bubblewrap, "CONTAINER_MARKS", [mark])
    jail = bubblewrap.Bubblewrap()
    assert "max_user_namespaces" in jail.fix
    mark.touch()
    assert "container" in jail.fix
    switch.write_text("1\n")
    assert "AppArmor" in jail.fix


def checks_of(home, *flags, **settings):
    ran = run_cli(home, "doctor", "--json", *flags, **settings)
    checks = json.loads(ran.stdout)["checks"]
    return ran.returncode, {each["name"]: (each["status"], each["detail"]) for each in checks}


def test_live_makes_one_small_call_and_runs_no_tool(home):
    with ModelServer(models=LISTS["own"]) as models, ComposioStandIn() as composio:
        settings = models.settings | composio.settings
        assert "model call" not in checks_of(home, **settings)[1]
        code, checks = checks_of(home, "--live", **settings)
    assert (code, len(models.requests), composio.executed) == (0, 1, [])
    assert checks["model call"][1].startswith("anthropic/sage answered") and models.bill < 0.03
    wrappers = [name for name in checks if name.startswith(("gmail_", "slack_"))]
    assert [checks[name][0] for name in wrappers] == ["ok"] * 4


def test_live_finds_a_bad_key_and_schemas_that_have_moved(home):
    def changed(slug, **fields):
        known = SCHEMAS[slug]["properties"] | fields
        schema = {"properties": {name: field for name, field in known.items() if field}}
        composio.add_tool(slug, dict, schema=schema)

    with ModelServer() as models, ComposioStandIn() as composio:
        models.queue(Answer.error(401))
        changed("SLACK_SEND_MESSAGE", markdown_text=None, blocks={"type": "array"})
        changed("GMAIL_FETCH_EMAILS", verbose=None)
        code, checks = checks_of(home, "--live", **models.settings | composio.settings)
    assert code == 1 and "OPENROUTER_API_KEY" in checks["model call"][1]
    status, detail = checks["slack_post_message"]
    assert status == "failed" and "no field markdown_text" in detail and "type 'array'" in detail
    assert checks["gmail_search"][0] == "warning" and "verbose" in checks["gmail_search"][1]


def test_a_python_that_cannot_be_used_fails(home):
    code, checks = checks_of(home, python="/no/python")
    assert code == 1 and checks["python"][0] == "failed" and "/no/python" in checks["python"][1]
