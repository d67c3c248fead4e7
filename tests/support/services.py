"""Real Gitea, ntfy and mail servers on loopback. `.ci/run` installs the first two."""

import contextlib
import email
import email.policy
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest
from aiosmtpd.controller import Controller

from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS

NOBODY = 65534
GITEA_SETTINGS = """\
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 60000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[webhook]
ALLOWED_HOST_LIST = loopback
DELIVER_TIMEOUT = 60
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[log]
LEVEL = Warn
"""


def program(name):
    return (
        os.environ.get(f"TEST_{name.upper()}")
        or shutil.which(name)
        or pytest.skip(f"set TEST_{name.upper()} to the program {name}")
    )


class Service:
    """A server that a test can stop, and start again on the same port with the same data."""

    def __init__(self, folder, port, command, health, **options):
        self.url = f"http://127.0.0.1:{port}"
        self._log = folder / "log"
        self._command, self._health, self._options = command, health, options
        self._process = None

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            assert self._process.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline, self._log.read_text()
            with contextlib.suppress(httpx.TransportError):
                if httpx.get(self.url + self._health, verify=False).is_success:
                    return
            time.sleep(0.1)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()


@contextlib.contextmanager
def running_ntfy(*flags):
    """Gives a `Service`. Its messages outlast a restart."""
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        (folder / "server.yml").touch()
        command = [program("ntfy"), "serve", "--config", folder / "server.yml"]
        command += ["--listen-http", f"127.0.0.1:{port}", "--cache-file", folder / "cache.db"]
        command += ["--visitor-request-limit-exempt-hosts", "127.0.0.1", *flags]
        ntfy = Service(folder, port, command, "/v1/health")
        try:
            ntfy.start()
            yield ntfy
        finally:
            ntfy.stop()


@contextlib.contextmanager
def running_gitea(user="ada"):
    """Gives a `Service` with one user, their `token`, and `api`, a client that has the token."""
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        gitea = [shutil.copy(program("gitea"), folder), "--config", folder / "app.ini"]
        (folder / "app.ini").write_text(GITEA_SETTINGS.format(port=port))
        options = {"cwd": folder, "env": {"PATH": "/usr/bin:/bin", "HOME": name, "USER": "git"}}
        if os.geteuid() == 0:  # It refuses to run as root.
            options |= {"user": NOBODY, "group": NOBODY}
            for path in (folder, folder / "app.ini"):
                os.chown(path, NOBODY, NOBODY)

        def run(*arguments):
            return subprocess.check_output([*gitea, *arguments], text=True, **options)

        run("migrate")
        account = ["--username", user, "--email", f"{user}@example.com", "--random-password"]
        run("admin", "user", "create", *account, "--must-change-password=false")
        token = run("admin", "user", "generate-access-token", "--username", user, "--raw")
        service = Service(folder, port, [*gitea, "web"], "/api/healthz", **options)
        service.token = token.split()[-1]
        headers = {"Authorization": f"token {service.token}"}
        try:
            service.start()
            base_url = f"{service.url}/api/v1"
            with httpx.Client(base_url=base_url, headers=headers, timeout=PATIENCE_SECONDS) as api:
                service.api = api
                yield service
        finally:
            service.stop()


class Mailbox:
    """The `messages` that a real SMTP server on `port` has taken."""

    def __init__(self):
        self.port = free_port()
        self.messages = []

    async def handle_DATA(self, _server, _session, envelope):
        policy = email.policy.default
        self.messages.append(email.message_from_bytes(envelope.content, policy=policy))
        return "250 OK"


@contextlib.contextmanager
def running_mail(mailbox=None):
    """Gives a `Mailbox`. Pass an earlier one to have its server come back."""
    mailbox = mailbox or Mailbox()
    sign_in = {"auth_require_tls": False, "auth_callback": lambda _kind, _user, _password: True}
    smtp = Controller(mailbox, "127.0.0.1", mailbox.port, server_hostname="localhost", **sign_in)
    smtp.ready_timeout = PATIENCE_SECONDS
    smtp.start()
    try:
        yield mailbox
    finally:
        smtp.stop()
