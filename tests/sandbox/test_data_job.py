"""Real data work through an MCP client, past a kill and a restart of the server."""

import pytest

from tests.sandbox.conftest import slow_in_other_jails
from tests.support.orders import CELLS, write_orders
from tests.support.server import PATIENCE_SECONDS, serve

pytestmark = pytest.mark.anyio

LOAD = """
con = duckdb.connect("orders.duckdb")
con.execute("create table orders as from read_csv(?)", [CSV])
"""
# Neither an interrupt nor Python's own signal handling gets through to it.
INSERT_AND_HANG = """
con.execute("insert into orders select * from orders limit 5000")
import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
con.sql("select sum(hash(i)) from range(1_000_000_000_000) numbers(i)").fetchall()
"""
COUNT = """
with duckdb.connect("orders.duckdb") as again:
    print(again.sql("select count(*) from orders").fetchall()[0][0] - len(orders))
del again
print(frame.filter(polars.col("quantity") > 0).height, len(forest.predict(sample[inputs][:3])))
"""


@slow_in_other_jails
@pytest.mark.parametrize(
    "megabytes", [4, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(900)])]
)
async def test_work_goes_on_with_its_frames_and_every_committed_row(
    jail, home, tmp_path, megabytes, monkeypatch
):
    # The client would kill a server that is slow to save the variables.
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", PATIENCE_SECONDS)
    csv = tmp_path / "data" / "orders.csv"
    csv.parent.mkdir()
    rows = write_orders(csv, megabytes)

    async def run(source, timeout=200):
        arguments = {"type": "code", "content": source, "run": True, "timeout": timeout}
        return await session.call("cell_create", sessionId=notebook, **arguments)

    async with serve(home, "--mount", csv.parent, sandbox=jail) as session:
        created = await session.call("notebook_create", title="Orders", language="python")
        notebook = created["session"]["sessionId"]
        results = [await run(source) for source in (f"CSV = {str(csv)!r}", *CELLS, LOAD)]
        assert "".join(each["stderr"] for each in results) == ""
        printed = "".join(each["stdout"] for each in results)
        assert printed == f"{rows}\n(48, 2)\n{rows}\n8\nTrue\nTrue\n"

        killed = await run(INSERT_AND_HANG, timeout=3)
        assert (killed["timedOut"], killed["restored"], killed["lost"]) == (True, True, ["con"])
        after = await run(COUNT)
        assert after["stdout"] == f"5000\n{rows} 3\n", after["stderr"]

    async with serve(home, "--mount", csv.parent, sandbox=jail) as session:
        after = await run(COUNT)
        assert (after["stdout"], after["stderr"]) == (f"5000\n{rows} 3\n", "")
        assert (await run(CELLS[-1]))["stdout"] == "True\n"
