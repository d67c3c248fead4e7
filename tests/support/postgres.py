"""A Postgres cluster of one's own, to restart."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.ports import free_port


def postgres_programs():
    """The folder with `pg_ctl`, or None."""
    found = shutil.which("pg_ctl") or max(
        Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None
    )
    return found and Path(found).resolve().parent


class Cluster:
    def __init__(self, folder):
        self._folder = folder
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        self._port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self._port}/postgres"
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "--auth=trust", "--username=postgres", "--encoding=UTF8", "--no-sync")

    def start(self):
        options = f"-p {self._port} -k {self._folder} -c listen_addresses=127.0.0.1"
        options += " -c max_connections=300 -c fsync=off"
        self._run("pg_ctl", "start", "--log", f"{self._folder}/log", "--options", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def _run(self, program, *arguments):
        command = [postgres_programs() / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd="/", stdout=subprocess.DEVNULL, check=True)


@contextlib.contextmanager
def own_postgres():
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(folder)
        cluster.start()
        try:
            yield cluster
        finally:
            cluster.crash()
