"""What approvals cost a read, and how soon an answer reaches the code that waits."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.code import run, serving
from benchmarks.harness.rows import Row, within
from benchmarks.harness.stdio import BARE_SERVER, RawClient, bare
from benchmarks.harness.timing import medians
from runwright import Runwright

CALL = "await call_tool('bare', 'empty')"
IMPORTS = "import time\nfrom sandbox_py import call_tool\n"


def rows() -> Iterator[Row]:
    yield from reads()
    yield from answers()


def reads() -> Iterator[Row]:
    servers, marked = {"bare": BARE_SERVER}, "--read-only-tools=bare.empty"
    with serving(servers, marked) as on, serving(servers, marked, "--confirm=off") as off:
        cases = {
            "a code_run with one read": partial(plan_of, 1),
            "a code_run with 50 reads": partial(plan_of, 50),
            "a warm cell with one read": cell_of,
        }
        for name, case in cases.items():
            ours, theirs = medians(case(on), case(off), rounds=100, pause=0.03)
            name = f"{name}, under --confirm writes"
            yield Row(name, ours, peer=theirs, peer_name="--confirm off", must=within(1.1))


def plan_of(count: int, client: RawClient) -> Callable[[], object]:
    code = f"{IMPORTS}for _ in range({count}): last = {CALL}\nreturn last['outcome']"
    return lambda: run(client, code, "ok")


def cell_of(client: RawClient) -> Callable[[], object]:
    book = client.call("notebook_create", title="Reads", language="python")["session"]["sessionId"]
    code = f"{IMPORTS}({CALL})['outcome']"
    cell = client.call("cell_create", sessionId=book, type="code", content=code)["cell"]["id"]

    def execute() -> None:
        assert client.call("cell_execute", sessionId=book, cellId=cell)["value"] == "'ok'"

    return execute


def answers() -> Iterator[Row]:
    """From the start of the answer until the guest has its result, by the machine's clock."""
    with tempfile.TemporaryDirectory() as home:
        entry = {"command": BARE_SERVER[0], "args": BARE_SERVER[1:]}
        Path(home, "mcp.json").write_text(json.dumps({"mcpServers": {"bare": entry}}))
        with (
            ThreadPoolExecutor() as pool,
            Runwright(home=home, confirm="all", on_approval=lambda _: None) as client,
            bare() as floor,
        ):

            def answer(give: Callable[[str], object], outcome: str) -> float:
                code = f"{IMPORTS}return ({CALL})['outcome'], time.time()"
                plan = pool.submit(client.tools.run, code)
                (asked,) = client.approvals.wait(60)
                started = time.time()
                give(asked.id)
                got, ended = plan.result().result
                assert got == outcome
                return float(ended - started) * 1000

            approved, denied, empty = medians(
                partial(answer, client.approvals.approve, "ok"),
                partial(answer, client.approvals.deny, "refused"),
                lambda: floor.call("empty"),
                rounds=40,
                pause=0.05,
            )
    for name, ours in [("an approval, with the send,", approved), ("a denial", denied)]:
        name = f"{name} reaches waiting code"
        yield Row(name, ours, peer=empty, peer_name="empty call", must=within(10))
