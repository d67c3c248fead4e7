import json
import sys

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
