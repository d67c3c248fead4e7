"""The jobs of examples/jobs, set up by the commands of docs/writing-a-job.md, on default settings.

Gitea, ntfy, the mail server and its MCP server are real.
"""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import httpx2
import pytest
from uv import find_uv_bin

from tests.alerts.support import passes
from tests.support.api import Api
from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS, RUNWRIGHT, environment, eventually, run_cli
from tests.support.services import running_gitea, running_mail, running_ntfy

pytestmark = pytest.mark.anyio

JOBS = Path(__file__).parents[2] / "examples" / "jobs"


@pytest.fixture(scope="module")
def gitea():
    with running_gitea() as service:
        yield service


@pytest.fixture
def mailbox():
    with running_mail() as box:
        yield box


class Person:
    """Types commands in one home, and reads their mail."""

    def __init__(self, home, mailbox):
        self.home, self.mailbox = home, mailbox
        home.mkdir()
        shutil.copy(JOBS / "mcp.json", home)
        (home / "settings.toml").write_text(f"port = {free_port()}\n")
        mail = f"mailto://127.0.0.1:{mailbox.port}?from=runwright@example.com&to=ada@example.com"
        self.store(RUNWRIGHT_NOTIFY=mail)

    def types(self, *arguments, **options):
        ran = run_cli(self.home, *arguments, **options)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def reads(self, *arguments):
        return json.loads(run_cli(self.home, *arguments, "--json").stdout)

    def store(self, **secrets):
        for name, value in secrets.items():
            self.types("secrets", "set", name, input=str(value))

    def subjects(self, word=""):
        return [str(m["Subject"]) for m in self.mailbox.messages if word in m["Subject"]]

    async def approves(self, *flags):
        (asked,) = await eventually(lambda: self.reads("approvals", "list"))
        self.types("approvals", "approve", asked["id"], *flags)
        return asked

    @contextlib.asynccontextmanager
    async def service(self):
        with (log := self.home.parent / "service.log").open("w") as output:
            command = [*RUNWRIGHT, "service", "run"]
            process = subprocess.Popen(command, env=environment(self.home), stderr=output)
        try:
            await eventually(lambda: "Serving the page" in log.read_text())
            yield
        finally:
            process.kill()
            process.wait()
            print(log.read_text())


class Repository:
    def __init__(self, gitea, name):
        self.api, self.path = gitea.api, f"/repos/ada/{name}"
        self.api.post("/user/repos", json={"name": name}).raise_for_status()
        for label in ("bug", "question", "stale"):
            self.post("labels", name=label, color="#777777")

    def post(self, path, **fields):
        self.api.post(f"{self.path}/{path}", json=fields).raise_for_status()

    def history(self, number):
        """Lists each label that was added, and each comment."""
        events = self.api.get(f"{self.path}/issues/{number}/timeline").json() or []
        return [each["label"]["name"] if each["label"] else each["body"] for each in events]


async def button_for(text, topic, clock):
    """Waits for the question that shows `text`, and returns a function that presses Approve."""

    def find():
        messages = map(
            json.loads,
            httpx2.get(f"{topic}/json?poll=1", verify=False, timeout=PATIENCE_SECONDS).iter_lines(),
        )
        return next((each for each in messages if text in each["message"]), None)

    message = await passes(clock, find, seconds=1)
    (button,) = [each for each in message["actions"] if each["label"] == "Approve"]
    return lambda: httpx2.post(
        button["url"], content=button["body"], verify=False, timeout=PATIENCE_SECONDS
    )


async def test_triage_goes_on_through_an_outage(home, mailbox, gitea, clock):
    ada, repository = Person(home, mailbox), Repository(gitea, "triage")

    def skip_to_the_retry():
        if next_run := ada.reads("status")["jobs"][0]["next_run"]:
            clock.set(max(datetime.fromisoformat(next_run), clock.now()))

    with running_ntfy() as ntfy:
        topic = f"{ntfy.url}/approvals"
        ada.store(GITEA_URL=gitea.url, GITEA_TOKEN=gitea.token, RUNWRIGHT_APPROVE_VIA=topic)
        ada.types("tools", "save", JOBS / "triage.py")
        hook = ada.reads("schedules", "add", "triage", "--webhook", "github")
        config = {"url": hook["url"], "secret": hook["secret"], "content_type": "json"}
        repository.post("hooks", type="gitea", config=config, events=["issues"], active=True)
        async with ada.service():
            repository.post("issues", title="It crashes at start")
            label = await ada.approves("--always")
            assert label["tool"] == "issueAddLabel"
            (await button_for("This is filed as a bug.", topic, clock))()
            await eventually(lambda: len(repository.history(1)) == 2)

            repository.post("issues", title="How do I start it?")
            press = await button_for("This is filed as a question.", topic, clock)
            gitea.stop()
            press()
            await eventually(lambda: ada.subjects("fail") or skip_to_the_retry())
            status = ada.reads("status")
            assert [each["tool"] for each in status["incidents"]] == ["triage"], status
            await asyncio.to_thread(gitea.start)
            await eventually(lambda: ada.subjects("again") or skip_to_the_retry())
            assert ada.reads("status")["ok"]
    for number, label in [(1, "bug"), (2, "question")]:
        assert repository.history(number) == [
            label,
            f"Thank you, @ada. This is filed as a {label}.",
        ]
    assert len(ada.subjects("fail")) == len(ada.subjects("again")) == 1, ada.subjects()


async def test_stale_issues_are_labelled_once(home, mailbox, gitea, clock):
    ada, repository = Person(home, mailbox), Repository(gitea, "stale")
    for number in range(32):  # That is more than a page.
        repository.post("issues", title=f"Issue {number}")
    ada.store(GITEA_URL=gitea.url, GITEA_TOKEN=gitea.token)
    arguments = json.dumps({"owner": "ada", "repo": "stale"})
    ada.types("tools", "save", JOBS / "stale_issues.py")
    assert ada.reads("tools", "test", "stale_issues", "--arguments", arguments)["writes"] == []
    clock.advance(days=40)
    tried = ada.reads("tools", "test", "stale_issues", "--arguments", arguments)
    assert len(tried["writes"]) == 33 and repository.history(1) == []
    ada.types("schedules", "add", "stale_issues", "0 9 * * MON", "--arguments", arguments)
    clock.advance(days=7)
    async with ada.service():
        await ada.approves("--always")
        await eventually(lambda: any("32 more" in str(each) for each in mailbox.messages))
        clock.advance(days=7)
        await eventually(lambda: len(ada.reads("runs", "list")["runs"]) == 2)
        await eventually(lambda: ada.reads("runs", "list")["runs"][0]["status"] == "completed")
    assert [repository.history(number + 1) for number in range(32)] == [["stale"]] * 32
    assert sum("more issues" in str(each) for each in mailbox.messages) == 1


async def test_each_invoice_is_mailed_once(home, mailbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(find_uv_bin()).parent}:{os.environ['PATH']}")
    ada, folder = Person(home, mailbox), tmp_path / "invoices"
    folder.mkdir()
    config = json.loads((home / "mcp.json").read_text())
    for_uvx = {
        name: value for name, value in os.environ.items() if name.startswith(("UV_", "SSL_"))
    }
    config["mcpServers"]["mail"]["env"] |= for_uvx  # This machine may have an index of its own.
    (home / "mcp.json").write_text(json.dumps(config))
    ada.store(MAIL_ADDRESS="ada@example.com", MAIL_PASSWORD="not-a-real-one")
    ada.store(MAIL_HOST="127.0.0.1", MAIL_PORT=mailbox.port, MAIL_SSL="false")
    ada.store(MAIL_RECIPIENTS="books@example.com")
    with (home / "settings.toml").open("a") as settings:
        print(f"mount = [{str(folder)!r}]", file=settings)
    ada.types("tools", "save", JOBS / "mail_invoices.py")
    watch = ["--watch", folder / "*.pdf", "--arguments", '{"to": "books@example.com"}']
    ada.types("schedules", "add", "mail_invoices", *watch)
    (folder / "March.pdf").write_bytes(b"%PDF-1.7 March")  # No process runs yet.
    (folder / "April.pdf").write_bytes(b"<html>Sign in to download")
    async with ada.service():
        await ada.approves("--always")
        await eventually(lambda: ada.subjects("fails"))
        assert "April.pdf is not a PDF" in ada.reads("status")["incidents"][0]["cause"]
        (folder / "April.pdf").write_bytes(b"%PDF-1.7 April")
        await eventually(lambda: ada.subjects("April"))
        await eventually(lambda: ada.reads("status")["ok"])
    invoices = [each for each in mailbox.messages if "Invoice" in each["Subject"]]
    attached = [next(each.iter_attachments()).get_content() for each in invoices]
    assert attached == [b"%PDF-1.7 March", b"%PDF-1.7 April"]


async def test_the_first_job_tells_of_a_changed_page(home, mailbox, tmp_path, clock):
    clock.set(clock.now().astimezone().replace(hour=12))
    ada, page = Person(home, mailbox), tmp_path / "page.html"
    page.write_text("Sold out")
    with Api(handler=partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        with (home / "settings.toml").open("a") as settings:
            print(f"allow_host = [{site.host!r}]", file=settings)
        arguments = json.dumps({"url": f"{site.url}/page.html"})
        ada.types("tools", "save", JOBS / "watch_page.py", "--example", arguments)
        ada.types("schedules", "add", "watch_page", "0 9 * * *", "--arguments", arguments)
        async with ada.service():
            clock.advance(days=1)
            await eventually(lambda: ada.reads("status")["jobs"][0]["last_success"])
            page.write_text("In stock")
            clock.advance(days=1)
            await eventually(lambda: any("has changed" in str(each) for each in mailbox.messages))
