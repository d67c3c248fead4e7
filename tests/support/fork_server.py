"""Imports runwright once, then forks a process for each request. `forks.py` is its client.

Run as a script, with the descriptor of a socket. It ends when that socket closes.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import io
import logging
import os
import pickle
import pkgutil
import runpy
import socket
import sys
import time

LIBRARIES = [
    "alembic.command",
    "alembic.config",
    "anyio._backends._asyncio",
    "dbos",
    "httpcore",
    "httpcore2",
    "psycopg",
    "pyseccomp",
    "requests",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
    "typer._click.decorators",
    "uvicorn.protocols.http.h11_impl",
]
"""What runwright or its dependencies import only at first use."""
LEFT_OUT = ("runwright.__main__", "runwright.sandbox.guest.", "runwright.store.migrations.")
LONGEST_REQUEST = 1 << 17


def import_everything():
    gc.disable()
    import shortcuts
    import templates  # noqa: F401 (It listens for new databases.)

    import runwright

    del sys.path[0]
    modules = [each.name for each in pkgutil.walk_packages(runwright.__path__, "runwright.")]
    for name in [*LIBRARIES, *(name for name in modules if not name.startswith(LEFT_OUT))]:
        with contextlib.suppress(Exception):  # The process that needs the module reports it.
            importlib.import_module(name)
    shortcuts.take_shortcuts()
    fill_caches()
    gc.freeze()
    gc.enable()


def fill_caches():
    """Does ahead what each process would do with the same result. It must start no thread."""
    from pydantic import BaseModel

    from runwright.errors import Unavailable
    from runwright.sandbox.node import find_node
    from runwright.saved.schedules.zones import zone_name
    from runwright.server.handlers import tools
    from runwright.server.toolsets import load_toolsets
    from runwright.settings import Settings
    from runwright.tls import verifying_context

    models = [BaseModel]
    for model in models:
        models += model.__subclasses__()
        if model.__module__.startswith("runwright."):
            model.model_rebuild(raise_errors=False)
    with contextlib.suppress(Unavailable):
        find_node(Settings.model_construct())
    zone_name("UTC")
    verifying_context(trust_env=True)
    verifying_context(trust_env=False)
    tools._describe = functools.cache(tools._describe)
    for toolset in load_toolsets([]):
        for tool in toolset.tools:
            tools._describe(tool)


@functools.cache
def import_composio():
    """Its SDK takes seconds to import, so it is left until a process has a key for it."""
    gc.disable()
    with contextlib.suppress(ImportError):
        importlib.import_module("composio")
    logging.root.handlers.clear()  # The import adds one.
    gc.freeze()
    gc.enable()


def serve(client):
    """Returns only in a new process, with the arguments that Python is to run there."""
    while True:
        message, descriptors, _, _ = socket.recv_fds(client, LONGEST_REQUEST, 4)
        if not message:
            os._exit(0)
        request = pickle.loads(message)
        if b"COMPOSIO_API_KEY" in request["env"]:
            import_composio()
        if (middle := os.fork()) == 0:
            if os.fork():  # The client is a subreaper, so the orphan becomes its child.
                os._exit(0)
            client.close()
            with open(descriptors[0], "wb", buffering=0) as reply:
                try:
                    arguments = take_on(descriptors[1:], **request)
                except OSError as error:
                    pickle.dump(error, reply)
                    os._exit(1)
                pickle.dump(os.getpid(), reply)
            return arguments
        os.waitpid(middle, 0)
        for descriptor in descriptors:
            os.close(descriptor)


def take_on(streams, arguments, cwd, env, new_session, group):
    """Gives this process what `subprocess.Popen` would have given a new one."""
    if new_session:
        os.setsid()
    if group >= 0:
        os.setpgid(0, group)
    os.chdir(cwd)
    os.environb.clear()
    os.environb.update(env)
    time.tzset()
    sys.modules["tempfile"].tempdir = None
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        stream = reopen(getattr(sys, name), number)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    return arguments


def reopen(old, number):
    """Python chooses a standard stream's buffering by what it is connected to."""
    unbuffered = old.write_through
    raw = io.FileIO(number, "wb" if number else "rb", closefd=False)
    raw.name = old.name
    buffer = (raw if unbuffered else io.BufferedWriter(raw)) if number else io.BufferedReader(raw)
    by_line = not unbuffered and (number == 2 or raw.isatty())
    stream = io.TextIOWrapper(buffer, old.encoding, old.errors, "\n", by_line, unbuffered)
    stream.mode = old.mode
    return stream


def run(arguments):
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


def leave_early():
    """Ends the process after threads and exit handlers, but before Python frees every object.

    That would copy all of the server's memory. Python itself ends a process that has crashed.
    """
    if isinstance(status, int):
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


if __name__ == "__main__":
    status = None
    atexit.register(leave_early)  # The first to be registered is the last to run.
    import_everything()
    try:
        run(serve(socket.socket(fileno=int(sys.argv[1]))))
        status = 0
    except SystemExit as ending:
        status = ending.code or 0
        raise
