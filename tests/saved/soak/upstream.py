"""A real mail server and a real Postgres table, whose own records say what has arrived."""

import contextlib
import email
import email.policy
import fcntl
import sys
from pathlib import Path

import psycopg
from aiosmtpd.controller import Controller

from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS
from tests.support.templates import postgres_database
from tests.tools.support import entry, write_config

SERVER = Path(__file__).with_name("server.py")


class Upstream:
    def __init__(self, folder, connection):
        self.folder = folder
        self._connection = connection
        self._mails = []

    async def handle_DATA(self, _server, _session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self._mails.append(("mail", str(message["Subject"]), message.get_content().strip()))
        return "250 OK"

    def log(self):
        """Lists each arrival as server, item and text, once no write is on its way."""
        with open(self.folder / "sending") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return self._mails + self._connection.execute("SELECT 'db', * FROM sales").fetchall()

    def plan_fault(self, server, item, fault):
        self.put(self.folder / "faults" / f"{server} {item}", fault)

    def put(self, path, text):
        """Writes a file in one step, so that no reader sees half of it."""
        (draft := self.folder / "draft").write_text(text)
        draft.replace(path)


@contextlib.contextmanager
def running_upstream(folder, home):
    """Starts both services, and lists their MCP servers in the home."""
    for name in ("in", "faults"):
        (folder / name).mkdir(parents=True)
    (folder / "sending").touch()
    port = free_port()
    with postgres_database() as url, psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE sales (item text, text text)")
        upstream = Upstream(folder, connection)
        smtp = Controller(upstream, "127.0.0.1", port, server_hostname="localhost")
        smtp.ready_timeout = PATIENCE_SECONDS
        smtp.start()
        mail = entry([sys.executable, SERVER, "mail", folder, port])
        write_config(home, mail=mail, db=entry([sys.executable, SERVER, "db", folder, url]))
        try:
            yield upstream
        finally:
            smtp.stop()
