import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.support.npm import program

HERE = Path(__file__).parent
NEWER_SERVER = [sys.executable, str(HERE / "newer_server.py")]
BROWSER = f"{sys.executable} -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' %s"
"""For the variable BROWSER: it follows redirects, as a user who agrees to everything would."""


def write_config(home, /, **servers):
    """Writes the home's mcp.json."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))


def entry(command, **keys):
    return {"command": command[0], "args": [str(word) for word in command[1:]], **keys}


def puppet(**options):
    """An entry for puppet.py."""
    return entry([sys.executable, "-IS", HERE / "puppet.py", json.dumps(options, default=str)])


def real(name, *arguments, **keys):
    """An entry for server-everything, server-filesystem or server-memory."""
    return entry([*program(f"@modelcontextprotocol/server-{name}"), *arguments], **keys)


def journaled(journal, method):
    lines = journal.read_text().split("\n")[:-1] if journal.exists() else []  # Only whole ones.
    return [event for event in map(json.loads, lines) if event["method"] == method]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def listening(command, port):
    """Runs an HTTP server, which is told its port in PORT."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env={**os.environ, "PORT": str(port)}, **quiet) as process:
        try:
            while not any(
                each.laddr.port == port for each in psutil.Process(process.pid).net_connections()
            ):
                assert process.poll() is None
                time.sleep(0.05)
            yield process
        finally:
            process.kill()
