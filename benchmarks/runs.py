"""Runs, against bare DBOS, their critical path and themselves. The model server is scripted."""

import asyncio
import contextlib
import json
import multiprocessing
import os
import sqlite3
import subprocess
import tempfile
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sqlalchemy import insert, select

from benchmarks.harness.rows import Row, scales, within
from benchmarks.harness.stdio import RUNWRIGHT, runwright
from benchmarks.harness.timing import medians, milliseconds_since
from runwright.app import App
from runwright.runs.request import RunRequest
from runwright.settings import load_settings
from runwright.store.tables import ledger
from runwright.store.tables import runs as tables
from runwright.testing import Answer, ChatRequest, ModelServer
from tests.support.postgres import own_postgres, postgres_programs

USER = "dev-local"
AT_ONCE = 8
COLLECTIVE = RunRequest(task="Say hello", mode="collective")
# Seconds and inputs. In batches it would take 4.2 s; its critical path is 3 s.
GRAPH = {"a": (2.4, ""), "b": (0.6, ""), "c": (1.2, "b"), "d": (0.6, "c"), "e": (0.6, "ad")}
CRITICAL_PATH_MS = 3000


def rows() -> Iterator[Row]:
    with _in_process(_serve_models) as server, tempfile.TemporaryDirectory() as folder:
        settings, root = server.recv(), Path(folder)
        yield from _against_bare_dbos(root, settings)
        yield _critical_path(root, settings)
        yield from _many_stored(root, settings)
        if postgres_programs():
            yield _scaling(root, settings)


def _script(request: ChatRequest) -> Answer | str:
    if "Split this task" in request.text:
        parts = [
            {"id": id, "task": f"sleep {s}", "depends_on": list(on)}
            for id, (s, on) in GRAPH.items()
        ]
        return json.dumps({"subtasks": parts})
    _, sleeps, seconds = request.text.splitlines()[-1].partition("sleep ")
    return Answer("done", delay=float(seconds) if sleeps else 0)


def _serve_models(pipe: Connection) -> None:
    with ModelServer(_script) as server:
        pipe.send(server.settings)
        pipe.recv()


@contextlib.contextmanager
def _in_process(target: Callable[..., None], *arguments: Any) -> Iterator[Connection]:
    """Each contender has a process, and so an interpreter lock and a DBOS, of its own."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=target, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.send(0)
        process.join()


async def _time_on_demand(pipe: Connection, one_run: Callable[[], Awaitable[None]]) -> None:
    slots = asyncio.Semaphore(AT_ONCE)

    async def in_turn() -> None:
        async with slots:
            await one_run()

    while count := await asyncio.to_thread(pipe.recv):
        started = time.perf_counter()
        await asyncio.gather(*(in_turn() for _ in range(count)))
        pipe.send(milliseconds_since(started))


def _bare_dbos(pipe: Connection, file: Path) -> None:
    """Four empty steps, through a queue that is woken as ours is, on SQLite in WAL mode."""
    from dbos import DBOS

    @DBOS.step()
    async def step() -> str:
        return "done"

    endings: dict[str, asyncio.Event] = {}

    @DBOS.workflow()
    async def workflow(key: str) -> None:
        def ended(_task: object) -> None:
            DBOS.wake_queue("bare")
            endings.pop(key).set()

        # `get_result` polls once a second, which would flatter us.
        task = asyncio.current_task()
        assert task
        task.add_done_callback(ended)
        for _ in range(4):
            await step()

    async def one_run() -> None:
        key = uuid.uuid4().hex
        ending = endings[key] = asyncio.Event()
        await DBOS.enqueue_workflow_async("bare", workflow, key)
        DBOS.wake_queue("bare")
        await ending.wait()

    async def main() -> None:
        DBOS.launch()
        await DBOS.register_queue_async("bare", worker_concurrency=AT_ONCE)
        await _time_on_demand(pipe, one_run)

    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "bare", "system_database_url": f"sqlite:///{file}", "log_level": "ERROR"})
    asyncio.run(main())
    DBOS.destroy()


def _ours(pipe: Connection, home: Path, settings: dict[str, Any]) -> None:
    async def main() -> None:
        async with App(load_settings(home=home, **settings)) as app:
            await app.runs.start()
            await _time_on_demand(pipe, lambda: _run(app, COLLECTIVE))

    asyncio.run(main())


async def _run(app: App, request: RunRequest) -> None:
    created = await app.runs.create(USER, request)
    result = await app.runs.wait_or_cancel(USER, created.run_id)
    assert result.status == "completed", result


def _against_bare_dbos(root: Path, settings: dict[str, Any]) -> Iterator[Row]:
    def timed(pipe: Connection, count: int) -> Callable[[], float]:
        def run() -> float:
            pipe.send(count)
            return float(pipe.recv())

        return run

    name = "bare DBOS, four queued steps"
    with (
        _in_process(_ours, root / "ours", settings) as ours,
        _in_process(_bare_dbos, root / "bare.db") as bare,
    ):
        one, floor = medians(timed(ours, 1), timed(bare, 1), rounds=40)
        yield Row("collective of three, create to result", one, "ms", floor, name, within(3))
        many, floor = medians(timed(ours, 40), timed(bare, 40), rounds=3, warmup=0)
        yield Row(
            "collectives on SQLite", 40_000 / many, "runs/s", 40_000 / floor, name, scales(0.5)
        )


def _variables(settings: dict[str, Any]) -> dict[str, str]:
    return {name.upper(): value for name, value in settings.items()}


def _critical_path(root: Path, settings: dict[str, Any]) -> Row:
    with runwright(home=root / "graph", env=_variables(settings)) as client:

        def swarm() -> None:
            run_id = client.call("smartspawn_run_create", task="Go", mode="swarm")["run_id"]
            result = client.call("smartspawn_run_result", run_id=run_id, wait_seconds=60)
            assert result["status"] == "completed" and len(result["artifacts"]) == len(GRAPH) + 4

        (ours,) = medians(swarm, rounds=3, warmup=1)
    return Row(
        "swarm of unequal nodes", ours, "ms", CRITICAL_PATH_MS, "its critical path", within(1.1)
    )


async def _fill(home: Path, settings: dict[str, Any], count: int) -> str:
    """Stores copies of one real run, with its nodes, events and account. Gives the id of one."""
    async with App(load_settings(home=home, **settings)) as app:
        await _run(app, COLLECTIVE)
        ids = [uuid.uuid4().hex for _ in range(count - 1)]
        with app.db.writing() as connection:
            run = connection.execute(select(tables.runs)).mappings().one()
            copies = [
                {**run, "id": id, "created_at": run["created_at"] - timedelta(seconds=age)}
                for age, id in enumerate(ids)
            ]
            connection.execute(insert(tables.runs), copies)
            parts = {tables.nodes: "run_id", tables.events: "run_id", ledger.accounts: "id"}
            for table, key in parts.items():
                query = select(table).where(table.c[key] == run["id"])
                for row in connection.execute(query).mappings().all():
                    shared = {**row, "id": None} if table is tables.events else row
                    connection.execute(insert(table), [{**shared, key: id} for id in ids])
    return ids[count // 2]


def _many_stored(root: Path, settings: dict[str, Any]) -> Iterator[Row]:
    ids = [asyncio.run(_fill(root / str(count), settings, count)) for count in (100_000, 100)]
    with runwright(home=root / "100000") as many, runwright(home=root / "100") as few:
        lists = medians(
            lambda: many.call("smartspawn_run_list"), lambda: few.call("smartspawn_run_list")
        )
        statuses = medians(
            lambda: many.call("smartspawn_run_status", run_id=ids[0]),
            lambda: few.call("smartspawn_run_status", run_id=ids[1]),
        )
    for tool, (ours, peer) in {"run_list": lists, "run_status": statuses}.items():
        yield Row(f"{tool} with 100,000 runs", ours, "ms", peer, "with 100", within(2))


def _scaling(root: Path, settings: dict[str, Any]) -> Row:
    with own_postgres() as postgres:
        one, four = (
            asyncio.run(_runs_a_second(root, settings, postgres.url, count)) for count in (1, 4)
        )
    return Row("four workers, 1 s model calls", four, "runs/s", one, "one worker", scales(3.2))


async def _runs_a_second(root: Path, settings: dict[str, Any], url: str, workers: int) -> float:
    options = ["--database-url", url, "--max-parallel-runs", "4", "--drain-timeout", "0"]
    request = RunRequest(task="sleep 1")
    async with contextlib.AsyncExitStack() as stack:
        front = load_settings(home=root / "front", database_url=url, serve_runs=False, **settings)
        app = await stack.enter_async_context(App(front))
        logs = [root / f"worker-{workers}-{number}.log" for number in range(workers)]
        for log in logs:
            command = [*RUNWRIGHT, "worker", "--home", str(log.with_suffix("")), *options]
            process = subprocess.Popen(
                command,
                env=os.environ | _variables(settings),
                stderr=stack.enter_context(log.open("w")),
            )
            stack.enter_context(process)
            stack.callback(process.terminate)

        async def batch(count: int) -> None:
            created = [await app.runs.create(USER, request) for _ in range(count)]
            for run in created:
                assert await app.runs.wait(USER, run.run_id, 300) == "completed"

        while not all("run finished" in log.read_text() for log in logs):
            await batch(4 * workers)
        started = time.perf_counter()
        await batch(40 * workers)
        return 40 * workers / (time.perf_counter() - started)
