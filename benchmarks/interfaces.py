"""The main action of each feature, through each interface that has it, on a large and a small home.

A row's ratio is the large home over the small one. A command's time includes its start.
"""

import asyncio
import itertools
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from sqlalchemy import insert, select

from benchmarks.harness.rows import Row, within
from benchmarks.harness.stdio import RUNWRIGHT, runwright
from benchmarks.harness.streamable import MODERN, HttpClient, http_server
from benchmarks.harness.timing import medians
from benchmarks.job_pages import fill
from runwright import Runwright
from runwright.app import App
from runwright.notebooks.model import NewCell
from runwright.saved.records import NewTool
from runwright.settings import load_settings
from runwright.store.tables.approvals import approvals
from tests.openapi.support import RecordingService, operation, parameter, spec


@dataclass(frozen=True)
class Size:
    jobs: int
    runs: int
    approvals: int
    cells: int
    operations: int


LARGE, SMALL = Size(150, 20_000, 100, 700, 1200), Size(5, 50, 2, 3, 12)
USER, NOTEBOOK, CELL = "dev-local", "orders", "c0"
PAST_RUNS = 10
SETTINGS = 'confirm = "off"\ntool_search = "keyword"\nrate_limit = 1000000\n'
QUERY = "cancel an invoice"
PLAN = "return sum(range(100))"
CALL = "from sandbox_py.servers import shop\nreturn await shop.get_order_0('7')"
JOB = '''from sandbox_py import state
from sandbox_py.servers import shop

async def main(order: int = 7) -> int:
    """Count the looks at an order."""
    await shop.get_order_0(str(order))
    state["looks"] = state.get("looks", 0) + 1
    return order
'''
JOB_CALL = "from sandbox_py.servers import saved\nreturn await saved.report()"
NOTEBOOK_FILE = {
    "cells": [{"cell_type": "code", "source": "print(1 + 1)", "metadata": {}, "outputs": []}],
    "metadata": {},
    "nbformat": 4,
    "nbformat_minor": 4,
}


class Home:
    """One home, with every interface open on it. Each method checks that its action succeeded."""

    def __init__(self, stack: ExitStack, size: Size, service: RecordingService) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.path = self.folder / "home"
        self._numbers = itertools.count()
        self._exported = self.folder
        token = asyncio.run(_prepare(self.path, size, service))
        (self.folder / "one.ipynb").write_text(json.dumps(NOTEBOOK_FILE))
        serve = [*RUNWRIGHT, "serve", "--http", "--home", str(self.path), "--port"]
        port, _ = stack.enter_context(http_server(serve))
        self.stdio = stack.enter_context(runwright("--log-level=error", home=self.path))
        self.http = HttpClient(port, MODERN, token)
        self.api = stack.enter_context(Runwright(home=self.path))
        address, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {token}"}
        browser = httpx2.Client(base_url=address, headers=headers, follow_redirects=True)
        self._browser = stack.enter_context(browser)
        self._browser.timeout = httpx2.Timeout(120)

    def command(self, *words: object, exit_code: int = 0) -> None:
        line = [*RUNWRIGHT, *map(str, words), "--home", str(self.path)]
        ran = subprocess.run(line, capture_output=True, stdin=subprocess.DEVNULL, text=True)
        assert ran.returncode == exit_code, ran

    def page(self, path: str, **body: Any) -> None:
        self._browser.request("POST" if body else "GET", path, **body).raise_for_status()

    def new_code(self) -> str:
        return f"{JOB}# Version {next(self._numbers)}\n"

    def new_file(self) -> Path:
        (file := self.folder / "draft.py").write_text(self.new_code())
        return file

    def jobs_folder(self, *, is_new: bool = False) -> Path:
        if is_new:
            self._exported = self.folder / f"jobs{next(self._numbers)}"
        return self._exported

    def backup_file(self) -> Path:
        return self.folder / f"backup{next(self._numbers)}.tar.gz"


def _cell(interface: str) -> dict[str, str]:
    """Each process has a notebook of its own, so that it owns the kernel."""
    return {"sessionId": f"{NOTEBOOK}-{interface}", "cellId": CELL}


def _mcp(tool: str, arguments: Callable[[Home, str], dict[str, Any]] | None = None, **fixed: Any):
    def call(home: Home, transport: str) -> None:
        given = arguments(home, transport) if arguments else fixed
        _succeeded(getattr(home, transport).call(tool, **given))

    return {f"MCP on {name}": partial(call, transport=name.lower()) for name in ("stdio", "HTTP")}


def _succeeded(result: Any) -> None:
    fields = result if isinstance(result, dict) else vars(result)
    inner = fields.get("result") if isinstance(fields.get("result"), dict) else {}
    assert fields.get("success", True) and (fields | inner).get("successful", True), result


COMMAND, PYTHON, PAGE = "the command line", "the Python API", "the page"
FEATURES: dict[str, dict[str, Callable[[Home], object]]] = {
    "a cell": {
        **_mcp("cell_execute", lambda _, transport: _cell(transport)),
        COMMAND: lambda h: h.command("run", h.folder / "one.ipynb"),
        PYTHON: lambda h: _succeeded(h.api.notebooks.get(f"{NOTEBOOK}-api").execute(CELL)),
        PAGE: lambda h: h.page(f"/notebooks/{NOTEBOOK}-http/cells/{CELL}/run", json={}),
    },
    "a plan": {**_mcp("code_run", code=PLAN), PYTHON: lambda h: _succeeded(h.api.tools.run(PLAN))},
    "a search": {
        **_mcp("tools_search", query=QUERY),
        COMMAND: lambda h: h.command("tools", "search", QUERY),
        PYTHON: lambda h: h.api.tools.search(QUERY)[0],
        PAGE: lambda h: h.page(f"/tools?q={QUERY}"),
    },
    "an OpenAPI call": {
        **_mcp("code_run", code=CALL),
        COMMAND: lambda h: h.command("tools", "call", "shop", "get_order_0", '{"id": "7"}'),
        PYTHON: lambda h: _succeeded(h.api.tools.call("shop", "get_order_0", {"id": "7"})),
    },
    "a saved tool's call": {
        **_mcp("code_run", code=JOB_CALL),
        COMMAND: lambda h: h.command("tools", "call", "saved", "report"),
        PYTHON: lambda h: _succeeded(h.api.saved.call("report")),
    },
    "a dry run": {
        **_mcp("tool_test", name="report"),
        COMMAND: lambda h: h.command("tools", "test", "report"),
        PYTHON: lambda h: _succeeded(h.api.saved.test("report")),
        PAGE: lambda h: h.page("/saved/report/dry-run", data={"version": 1}),
    },
    f"a test against {PAST_RUNS} past runs": {
        **_mcp("tool_test", name="report", code=JOB, against=PAST_RUNS),
        COMMAND: lambda h: h.command(
            "tools", "test", "report", "--file", h.new_file(), "--against", PAST_RUNS
        ),
        PYTHON: lambda h: _succeeded(h.api.saved.test("report", JOB, against=PAST_RUNS)),
        PAGE: lambda h: h.page("/saved/report/test", data={"code": JOB, "count": PAST_RUNS}),
    },
    "a save": {
        **_mcp("tool_save", lambda h, _: {"name": "draft", "code": h.new_code()}),
        COMMAND: lambda h: h.command("tools", "save", h.new_file()),
        PYTHON: lambda h: h.api.saved.save("draft", h.new_code()),
        PAGE: lambda h: h.page("/saved/draft/save", data={"code": h.new_code()}),
    },
    "a job's overview": {
        **_mcp("tool_get", name="job0"),
        COMMAND: lambda h: h.command("tools", "show", "job0"),
        PYTHON: lambda h: h.api.saved.overview("job0"),
        PAGE: lambda h: h.page("/saved/job0"),
    },
    "the list of schedules": {
        **_mcp("schedule_list"),
        COMMAND: lambda h: h.command("schedules", "list"),
        PYTHON: lambda h: h.api.schedules.list(),
        PAGE: lambda h: h.page("/saved"),
    },
    "the list of approvals": {
        COMMAND: lambda h: h.command("approvals", "list"),
        PYTHON: lambda h: h.api.approvals.list()[0],
        PAGE: lambda h: h.page("/approvals"),
    },
    "status": {
        COMMAND: lambda h: h.command("status", exit_code=1),  # Two of the jobs are failing.
        PYTHON: lambda h: h.api.status(),
        PAGE: lambda h: h.page("/"),
    },
    "an export": {
        COMMAND: lambda h: h.command("export", h.jobs_folder(is_new=True)),
        PYTHON: lambda h: h.api.saved.export(h.jobs_folder(is_new=True)),
    },
    "an apply with no change": {
        COMMAND: lambda h: h.command("apply", h.jobs_folder()),
        PYTHON: lambda h: h.api.saved.apply(h.jobs_folder()),
    },
    "a backup": {
        COMMAND: lambda h: h.command("backup", h.backup_file()),
        PYTHON: lambda h: h.api.backup(h.backup_file()),
    },
}
GIVE_EVERYTHING = ("the list of", "status", "an export", "an apply", "a backup")
"""These actions have more to give in a larger home, so they have no target."""


def rows() -> Iterator[Row]:
    with _homes() as homes:
        for feature, actions in FEATURES.items():
            aim = None if feature.startswith(GIVE_EVERYTHING) else within(2)
            for interface, action in actions.items():
                is_slow = interface == COMMAND or feature == "a backup"
                turns = {"rounds": 2, "warmup": 0} if is_slow else {"rounds": 7, "warmup": 1}
                large, small = medians(*(partial(action, home) for home in homes), **turns)
                yield Row(f"{feature}, by {interface}", large, "ms", small, "a small home", aim=aim)


@contextmanager
def _homes() -> Iterator[list[Home]]:
    with RecordingService() as service, ExitStack() as stack:
        yield [Home(stack, size, service) for size in (LARGE, SMALL)]


async def _prepare(home: Path, size: Size, service: RecordingService) -> str:
    """Fills a home, mostly with copies of what was made for real. Gives the user's token."""
    token = await fill(USER, home, None, (size.jobs, size.runs))
    (home / "settings.toml").write_text(SETTINGS)
    (file := home.with_name("shop.json")).write_text(json.dumps(_spec(size.operations)))
    entries = {"shop": {"openapi": str(file), "baseUrl": service.url}}
    (home / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    async with App(load_settings(home=home)) as app:
        cells = [NewCell(id=f"c{n}", type="code", content=f"print({n})") for n in range(size.cells)]
        for interface in ("stdio", "http", "api"):
            name = f"{NOTEBOOK}-{interface}"
            await app.notebooks.create(USER, "Orders", "python", cells=cells, notebook_id=name)
        await app.saved.save(USER, NewTool("report", JOB))
        for order in range(PAST_RUNS):
            await app.runs.wait(USER, await app.saved.start(USER, "report", {"order": order}))
        await app.saved.propose(USER, await app.saved.get(USER, "report"), f"{JOB}# Mended\n")
        with app.db.writing() as connection:
            asked = connection.execute(select(approvals)).one()._asdict()
            copies = [asked | {"id": f"{number:012x}"} for number in range(size.approvals - 1)]
            connection.execute(insert(approvals), copies)
    return token


def _spec(count: int) -> dict[str, Any]:
    things, verbs = ("order", "invoice", "customer", "refund"), ("get", "cancel", "archive")
    paths = {}
    for number, (verb, thing) in zip(
        range(count), itertools.cycle(itertools.product(verbs, things)), strict=False
    ):
        summary = f"{verb.title()} one {thing} of branch {number // 12}, by its id"
        described = operation(f"{verb}_{thing}_{number}", parameter("id", "path"), summary=summary)
        paths[f"/{number}/{thing}s/{{id}}"] = {"get" if verb == "get" else "post": described}
    return spec(paths)
