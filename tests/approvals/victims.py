"""Forks one worker after another, for a test to kill. A fork spares each the imports.

A worker prints its pid, and serves runs. Then it reads one line: code to run as a plan or cell.
"""

import asyncio
import gc
import importlib
import json
import os
import pkgutil

import runwright
from runwright.app import App
from runwright.notebooks.model import NewCell
from runwright.settings import load_settings

SERVICES = tuple(f"runwright.{name}." for name in ("runs", "planner", "store", "models", "tools"))
UNUSED = ("migrations", "search", "composio")


def read_line():
    line = b""
    while not line.endswith(b"\n"):  # By the byte, since the next worker reads the next line.
        if not (byte := os.read(0, 1)):
            os._exit(0)
        line += byte
    return json.loads(line)


async def work():
    app = App(load_settings())
    await app.runs.start()
    print(os.getpid(), flush=True)
    order = await asyncio.to_thread(read_line)
    if notebook := order["notebook"]:
        cell = await app.notebooks.add_cell(
            "ada", notebook, NewCell(type="code", content=order["code"])
        )
        await app.notebooks.execute("ada", notebook, cell.id)
    else:
        await app.sandbox.run_plan(order["code"], broker=app.broker("ada"))
    await asyncio.to_thread(read_line)


for module in pkgutil.walk_packages(runwright.__path__, "runwright."):
    if module.name.startswith(SERVICES) and not any(part in module.name for part in UNUSED):
        importlib.import_module(module.name)
for name in (
    "runwright.notebooks.service",
    "psycopg",
    "sqlalchemy.dialects.postgresql",
    "alembic.command",
):
    importlib.import_module(name)
gc.freeze()
while worker := os.fork():
    if not os.WIFSIGNALED(os.waitpid(worker, 0)[1]):
        break
else:
    asyncio.run(work())
