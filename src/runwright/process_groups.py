"""Sees to it that no MCP server or installer outlives this process, however this process ends.

A program and its descendants run in a process group that a guard leads: a shell that waits on a
pipe from this process. When the pipe closes, as it does even after SIGKILL, it ends the group.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator

NAME = "runwright-keeper"
SCRIPT = "trap '' TERM INT HUP; echo; read _; kill -TERM 0; sleep 1; kill -KILL 0"


@contextlib.asynccontextmanager
async def guarded_group() -> AsyncIterator[int]:
    """The id of a new process group. Whatever is still in it at the end is killed."""
    pipe = asyncio.subprocess.PIPE
    guard = await asyncio.create_subprocess_exec(
        *("/bin/sh", "-c", SCRIPT, NAME),
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.DEVNULL,
        env={"PATH": os.environ.get("PATH", "") + os.pathsep + os.defpath},
        process_group=0,
    )
    assert guard.stdin and guard.stdout
    try:
        await guard.stdout.readline()
        yield guard.pid
    finally:
        signal_group(guard.pid, signal.SIGKILL)
        guard.stdin.close()
        await guard.wait()


def signal_group(group: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def started_by_runwright() -> bool:
    """Whether this process is another runwright's server, through however many scripts."""
    import psutil

    try:
        return psutil.Process(os.getpgrp()).cmdline()[-1:] == [NAME]
    except psutil.Error:
        return False
