"""Process groups that end with runwright, for the MCP servers and installers that it starts.

Each group is led by a guard: a shell that waits on a pipe from this process. When the pipe closes,
as it does even after SIGKILL, the guard kills the group.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator

NAME = "runwright-keeper"
"""The guard's name in `ps`. Every release finds another runwright's guard by it, so it stays."""
SCRIPT = "trap '' TERM INT HUP; echo; read _; kill -TERM 0; sleep 1; kill -KILL 0"


@contextlib.asynccontextmanager
async def guarded_group() -> AsyncIterator[int]:
    """Creates a process group and gives its id. The block's end kills what is left in it."""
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
    """Says whether another runwright started this process, directly or through scripts."""
    import psutil

    try:
        return psutil.Process(os.getpgrp()).cmdline()[-1:] == [NAME]
    except psutil.Error:
        return False
