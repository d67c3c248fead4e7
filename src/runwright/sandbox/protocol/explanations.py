"""Says which limit or rule of the jail some code ran into, and which flag sets it."""

import os
import re
import signal
from pathlib import Path

from runwright.sandbox.jails.running import Exit, RunningJail
from runwright.settings.sandbox import SandboxSettings

# Runtimes print these when a limit refuses them something but doesn't kill them.
SIGNS = {
    "file_size": re.compile(r"File too large|File size limit exceeded|EFBIG"),
    "memory": re.compile(r"JavaScript heap out of memory"),
    "threads": re.compile(r"can't start new thread"),
}
NO_NETWORK = re.compile(
    "Connection refused|Network is unreachable|name resolution|Name or service not known"
    "|Could not resolve host|ECONNREFUSED|ENETUNREACH|EAI_AGAIN|ENOTFOUND"
    "|Could(?:n't| not) connect to server"
)
OWN_DATABASE = re.compile(r"The database at .+ failed: .*")
"""runwright's own outage, which code gets as the answer to a request."""
READ_ONLY = re.compile("Read-only file system|EROFS|readonly database|unable to open database file")
CLOSED_PATH = re.compile(
    r"(?:No such file or directory|Permission denied)(?::|, \w+) '(/[^']*)'", re.I
)
NOT_PERMITTED = re.compile("Operation not permitted|EPERM")
MOST_HOSTS = 10


def timed_out(settings: SandboxSettings, timeout: float) -> str:
    return (
        f"Timed out after {timeout:g} s. A call may ask for a timeout of up to "
        f"{settings.max_cell_timeout:g} s; {_flag('cell_timeout')} sets the default."
    )


def explain_exit(settings: SandboxSettings, ended: Exit) -> str | None:
    if ended.limit:
        return _explanation(settings, ended.limit)
    if ended.code == -signal.SIGXFSZ:
        return _explanation(settings, "file_size")
    if ended.code < 0:
        reason = f"Ended by signal {-ended.code} ({signal.strsignal(-ended.code)})."
        if ended.code == -signal.SIGKILL:
            reason += " The system does that when the machine is out of memory."
        return reason
    return None


def explain_error(jail: RunningJail, report: str) -> str | None:
    """Returns one line of advice, if a limit or the jail has likely caused the reported error."""
    if not report:
        return None
    settings = jail.settings
    if limit := next((name for name, sign in SIGNS.items() if sign.search(report)), None):
        return _explanation(settings, limit)
    if jail.backend_name == "none":
        return None
    network = _network_advice(jail)
    if network and NO_NETWORK.search(OWN_DATABASE.sub("", report)):
        return f"Code here can't connect to the network, or this machine's servers. {network}"
    if jail.backend_name == "seatbelt" and network and NOT_PERMITTED.search(report):
        return f"The Seatbelt jail refuses other files and network sockets. {network}"
    if jail.backend_name == "landlock" and NOT_PERMITTED.search(report):
        sockets = "signals to other programs" + (
            f", and network sockets. {network}" if network else "."
        )
        return (
            "Unlike bubblewrap, the Landlock jail refuses chmod, Unix sockets (as for "
            f"multiprocessing.Manager) and {sockets}"
        )
    paths = [Path(os.path.normpath(path)) for path in CLOSED_PATH.findall(report)]
    writable = (jail.scratch.work, *jail.grants.writable)
    readable = (Path("/tmp"), *jail.grants.readable, *writable)
    if not all(any(map(path.is_relative_to, readable)) for path in paths):
        return "Code here sees only its own folders. The operator can add one with --mount DIR."
    is_denied = "Permission denied" in report and not all(
        any(map(path.is_relative_to, writable)) for path in paths
    )
    if is_denied or READ_ONLY.search(report):
        return (
            "Mounted folders are read-only unless the operator gives --mount DIR:rw. SQLite needs "
            "that also to read a database in WAL mode; a copy in the working folder opens."
        )
    return None


def _network_advice(jail: RunningJail) -> str:
    fetch = "`from sandbox_py import fetch` and `await fetch(url)`"
    hosts = ", ".join(map(str, jail.rights.hosts_of(jail.spec.user)[:MOST_HOSTS]))
    return {
        "open": "",
        "proxy": f"It can call {hosts} (--allow-host) with a client that honours HTTPS_PROXY, "
        f"or with {fetch}.",
        "pairs": f"To call {hosts} (--allow-host), use a Python client such as requests, "
        f"or {fetch}.",
        "closed": "The operator can allow a host with --allow-host HOST, or everything "
        "with --allow-network.",
    }[jail.network]


def _explanation(settings: SandboxSettings, limit: str) -> str:
    memory, reserve = settings.memory_limit, settings.memory_reserve
    return {
        "memory": f"Ended for using more than {memory.human_readable()} of memory. "
        f"That limit is {_flag('memory_limit')}.",
        "reserve": f"Ended because the machine had less than {reserve.human_readable()} of memory "
        f"left. That limit is {_flag('memory_reserve')}.",
        "processes": f"Ended for having over {settings.process_limit} processes. "
        f"That limit is {_flag('process_limit')}.",
        "threads": f"The number of threads is capped in proportion to {_flag('process_limit')}.",
        "file_size": f"A file may grow to {settings.file_size_limit.human_readable()}. "
        f"That limit is {_flag('file_size_limit')}.",
    }[limit]


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')} (RUNWRIGHT_{setting.upper()})"
