"""The official TypeScript client and the MCP conformance suite, against the real toolsets."""

import json
import subprocess
from pathlib import Path

import pandas
import pytest
from PIL import Image

from tests.support import npm
from tests.support.server import RUNWRIGHT, environment, serve_http

pytestmark = pytest.mark.anyio

CLIENTS = Path(__file__).with_name("clients")
# The suite's other server scenarios call tools, resources and prompts of its own.
GENERAL_SCENARIOS = [
    "server-initialize",
    "ping",
    "tools-list",
    "resources-list",
    "prompts-list",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
]
ANALYSIS = """\
import time, pandas, matplotlib.pyplot as plt
end = time.monotonic() + 180
sales = pandas.read_csv("sales.csv", usecols=["region", "amount"])
print(len(sales), "rows")
totals = sales.groupby("region").amount.sum()
time.sleep(max(0, end - time.monotonic()))
totals.to_excel("totals.xlsx")
totals.plot.bar()
plt.savefig("totals.png")
"""


def run_client(script, env=None, **given):
    finished = subprocess.run(
        ["node", "--input-type=module", "-e", (CLIENTS / script).read_text(), json.dumps(given)],
        cwd=npm.install("@modelcontextprotocol/sdk"),
        env=env,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(finished.stdout)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("home")) as server:
        yield server


def test_the_typescript_client_runs_three_languages(home):
    cells = {
        "a.py": "import sys\nprint(6 * 7)\nprint('careful', file=sys.stderr)\n1 / 0",
        "b.ts": "const n: number = 6; console.log(n * 7); console.error('careful');",
        "c.js": "console.log(await 42); console.error('careful'); process.exit(3);",
    }
    command = [*RUNWRIGHT, "serve"]
    seen = run_client("three-languages.mjs", environment(home), command=command, cells=cells)
    assert [result["exitCode"] for result in seen["results"].values()] == [1, 0, 3]
    for result in seen["results"].values():
        assert result["stdout"] == "42\n"
        assert result["stderr"].startswith("careful\n")
        assert result["executionTime"] > 0
    assert seen["refused"]["isError"]


@pytest.mark.parametrize("seconds", [1, pytest.param(60, marks=pytest.mark.slow)])
async def test_the_typescript_client_fetches_a_cells_result_later(server, seconds):
    content = f"import time\ntime.sleep({seconds})\nprint('awake')"
    token = await server.token(f"sleeper-{seconds}")
    seen = run_client("fetch-later.mjs", url=f"{server.url}/mcp", token=token, content=content)
    assert seen["created"]["status"] == "working"
    result = seen["result"]["structuredContent"]
    assert (result["stdout"], result["executionTime"] >= seconds * 1000) == ("awake\n", True)
    assert [task["status"] for task in seen["listed"]] == ["completed"]


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_typescript_client_follows_a_long_analysis_of_a_large_upload(home, tmp_path):
    rows = "".join(f"{'NESW'[n % 4]},{n % 4 + 1},{'note ' * 9}\n" for n in range(1000))
    with (tmp_path / "sales.csv").open("w") as file:
        file.writelines(["region,amount,note\n", *[rows] * 4000])
    with serve_http(home, max_wait=50) as server:
        given = {"url": server.url, "token": await server.token("ada"), "folder": str(tmp_path)}
        seen = run_client("large-analysis.mjs", content=ANALYSIS, **given)
    *waits, last = seen["answers"]
    assert seen["uploaded"]["size"] > 200_000_000
    assert len(waits) >= 3 and waits[-1]["stdout"] == "4000000 rows\n"
    assert (last["exitCode"], last["images"]) == (0, 1)
    totals = pandas.read_excel(tmp_path / "totals.xlsx", index_col="region").amount
    assert totals.to_dict() == {"N": 10**6, "E": 2 * 10**6, "S": 3 * 10**6, "W": 4 * 10**6}
    with Image.open(tmp_path / "totals.png") as plot:
        assert len(plot.getcolors(10**6)) > 2


@pytest.mark.parametrize("scenario", GENERAL_SCENARIOS)
async def test_conformance(server, scenario, tmp_path):
    suite = npm.conformance()
    proxy = ["node", CLIENTS / "token-proxy.mjs", f"{server.url}/mcp", await server.token("suite")]
    with subprocess.Popen(proxy, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as running:
        url = f"http://127.0.0.1:{int(running.stdout.readline())}/mcp"
        command = [*suite, "server", "--url", url, "--scenario", scenario]
        finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert " 0 failed" in finished.stdout and "Passed: 0/" not in finished.stdout
