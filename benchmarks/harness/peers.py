"""Installs peers under .peers/, apart from runwright's own environment, and times them."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

PEERS = Path(__file__).parents[2] / ".peers"
TIMER = """
import sys, time
for _ in sys.stdin:
    started = time.perf_counter()
    work()
    print((time.perf_counter() - started) * 1000, file=sys.__stdout__, flush=True)
"""


def python_peer(name: str, *requirements: str) -> Path:
    """The `python` of an environment with these packages."""
    python = PEERS / name / "bin" / "python"
    with _installing(name, requirements) as needed:
        if needed:
            uv = [find_uv_bin(), "--quiet"]
            _run(*uv, "venv", "--allow-existing", "--python", sys.executable, PEERS / name)
            _run(*uv, "pip", "install", "--compile-bytecode", "--python", python, *requirements)
    return python


def node_peer(name: str, *packages: str) -> Path:
    """The `node_modules` that has these packages."""
    with _installing(name, packages) as needed:
        if needed:
            quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"]
            _run("npm", "install", "--prefix", PEERS / name, "--ignore-scripts", *quiet, *packages)
    return PEERS / name / "node_modules"


@contextmanager
def timed_program(
    python: str | Path, source: str, variables: dict[str, str]
) -> Iterator[Callable[[], float]]:
    """Starts a program that defines `work`. Gives a function that has it time one call, in ms."""
    command, pipe = [python, "-c", source + TIMER], subprocess.PIPE
    env = {"PATH": os.environ["PATH"]} | variables
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as process:

        def time_a_call() -> float:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield time_a_call


@contextmanager
def _installing(name: str, packages: tuple[str, ...]) -> Iterator[bool]:
    record = PEERS / name / "installed"
    record.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(PEERS / f"{name}.lock"):
        yield not record.exists() or record.read_text() != " ".join(packages)
        record.write_text(" ".join(packages))


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)
