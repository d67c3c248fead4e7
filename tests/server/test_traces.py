"""Traces, as a receiver on loopback decodes them with OpenTelemetry's own protobuf classes."""

import contextlib
import json
import secrets
import subprocess
import sys

import httpx2
import pytest
from mcp import MCPError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from runwright.testing import ModelServer
from tests.approvals.support import Shop, answer, waiting
from tests.saved.support import EVERY_SECOND, save
from tests.support.api import Api, Handler
from tests.support.ports import free_port
from tests.support.server import (
    PATIENCE_SECONDS,
    RUNWRIGHT,
    environment,
    eventually,
    run_cli,
    serve,
    serve_http,
)
from tests.tools.support import journaled

pytestmark = pytest.mark.anyio

PRIVATE = "private-words"
PLAN = """
import urllib.request
from sandbox_py import call_tool, fetch, spawn
await call_tool("shop", "post", {"channel": "#a", "text": "PRIVATE"})
await fetch("URL/rates?key=PRIVATE")
await spawn("PRIVATE")
raise ValueError("PRIVATE")
"""
CELL = "import urllib.request\nurllib.request.urlopen('URL/rates?key=PRIVATE').read()"
JOB = '''
from sandbox_py import call_tool, job


async def main():
    """Post what came."""
    await call_tool("shop", "look", {})
    await call_tool("shop", "post", {"channel": "#a", "text": job.event.json()["text"]})
'''


class Span:
    def __init__(self, span, scope):
        self.name, self.scope = span.name, scope
        self.trace, self.id = span.trace_id.hex(), span.span_id.hex()
        self.parent = span.parent_span_id.hex()
        self.has_failed = span.status.code == span.status.STATUS_CODE_ERROR
        self.facts = {
            each.key: getattr(each.value, each.value.WhichOneof("value"))
            for each in span.attributes
        }


class Receiver(Api):
    def __init__(self):
        super().__init__(handler=Receive)
        self.requests = []
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        self.env["OTEL_EXPORTER_OTLP_TIMEOUT"] = str(PATIENCE_SECONDS)

    @property
    def spans(self):
        scopes = (
            scope
            for request in list(self.requests)
            for resource in request.resource_spans
            for scope in resource.scope_spans
        )
        return [Span(span, scope.scope.name) for scope in scopes for span in scope.spans]

    def at(self, *path):
        """The spans whose names, from the top of their trace down, are these."""
        spans = {span.id: span for span in self.spans}

        def path_of(span):
            return (
                (*path_of(spans[span.parent]), span.name) if span.parent in spans else (span.name,)
            )

        return [span for span in spans.values() if path_of(span) == path]


class Receive(Handler):
    def do_POST(self):
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append(ExportTraceServiceRequest.FromString(body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
    assert PRIVATE not in str(receiver.requests)
    assert {span.scope for span in receiver.spans} <= {"runwright", "mcp-python-sdk"}


@contextlib.contextmanager
def worker(home, env):
    with subprocess.Popen([*RUNWRIGHT, "worker"], env=environment(home, env)) as process:
        try:
            yield
        finally:
            process.terminate()
            process.wait(PATIENCE_SECONDS)


async def test_a_call_is_one_trace_through_code_approvals_tools_and_models(
    receiver, home, make_app
):
    shop, app, trace = Shop(home), make_app(), secrets.token_hex(16)
    meta = {"traceparent": f"00-{trace}-{secrets.token_hex(8)}-01"}
    with Api() as api, ModelServer(lambda _: PRIVATE) as models:
        plan, cell = (
            each.replace("URL", api.url).replace("PRIVATE", PRIVATE) for each in (PLAN, CELL)
        )
        options = {"env": receiver.env | models.env, "allow_host": api.host, "user": "ada"}
        async with serve(home, **options) as one, serve(home, **options) as other:
            await one.client.call_tool("code_run", {"code": plan, "wait": 0}, meta=meta)
            await answer(app, *await waiting(app))
            made = await one.call("notebook_create", title=PRIVATE, language="python")
            new = {"sessionId": made["session"]["sessionId"], "type": "code"}
            await one.call("cell_create", **new, content="1", run=True)
            cell_id = (await other.call("cell_create", **new, content=cell))["cell"]["id"]
            await other.call("cell_execute", sessionId=new["sessionId"], cellId=cell_id)
            with pytest.raises(MCPError, match="Unknown resource"):
                await one.read(f"unknown://{PRIVATE}")
            (code,) = await eventually(lambda: receiver.at("tools/call code_run", "code"))
            # A client kills a server that is slow to end, and its last spans would be lost.
            await eventually(lambda: receiver.at("tools/call cell_execute", "code", "GET"))
            await eventually(lambda: receiver.at("resources/read"))
    top, post = ("tools/call code_run", "code"), "execute_tool shop.post"
    assert code.trace == trace and code.has_failed and code.facts["user.id"] == "ada"
    (approval,) = receiver.at(*top, post, "approval")
    assert approval.facts["runwright.approval.state"] == "approved"
    (sent,) = receiver.at(*top, post, "MCP send tools/call post")
    (received,) = journaled(shop.log, "tools/call")
    assert received["params"]["_meta"]["traceparent"].startswith(f"00-{trace}-{sent.id}")
    (request,) = receiver.at(*top, "GET")
    assert request.facts["http.response.status_code"] == 200 and request.facts["runwright.sent"]
    model = models.requests[0].model
    (chat,) = receiver.at(*top, "queue single", "run single", f"chat {model}")
    assert chat.facts["gen_ai.request.model"] == model and chat.facts["gen_ai.usage.input_tokens"]
    # This cell ran in the first server's kernel, and its request went through the proxy.
    assert receiver.at("tools/call cell_execute", "code", "GET")
    assert receiver.at("resources/read")[0].has_failed
    assert "Unknown resource" not in str(receiver.requests)


async def test_a_webhook_is_one_trace_across_processes_and_a_replay(receiver, home, make_app):
    shop, app = Shop(home), make_app(serve_runs=False)
    await save(app, "forward", JOB, uses=["shop.look", "shop.post"])
    hook = await app.schedules.create("ada", "forward", webhook="token")
    headers = {"Authorization": f"Bearer {await app.triggers.secret('ada', hook.schedule_id)}"}
    with serve_http(home, env=receiver.env, serve_runs=False) as server:
        async with httpx2.AsyncClient(
            base_url=server.url, headers=headers, timeout=PATIENCE_SECONDS
        ) as http:
            for number in (1, 2):  # The second waits behind the first.
                await http.post(f"/hooks/{hook.schedule_id}", json={"text": f"{PRIVATE} {number}"})
    top = ("webhook", "queue tool forward", "run tool forward")
    with worker(home, receiver.env):
        pending = await waiting(app)
    await answer(app, *pending)
    with worker(home, receiver.env):
        await answer(app, *await waiting(app))
        await eventually(lambda: len(receiver.at(*top)) == 3)
    assert len(shop.posts) == 2
    first, second = (span.trace for span in receiver.at("webhook"))
    attempts = [(span.trace, span.facts["runwright.run.attempt"]) for span in receiver.at(*top)]
    assert attempts == [(first, 1), (first, 2), (second, 1)]
    reads = receiver.at(*top, "code", "execute_tool shop.look")
    assert [span.facts["runwright.sent"] for span in reads] == [True, False, True]


async def test_each_tick_starts_a_trace(receiver, home, make_app):
    app, path = make_app(serve_runs=False), ("queue tool idle", "run tool idle", "code")
    await save(app, "idle", "def main(): pass")
    await app.schedules.create("ada", "idle", EVERY_SECOND)
    with worker(home, receiver.env):
        await eventually(lambda: len({span.trace for span in receiver.at(*path)}) >= 2)
    assert {span.facts["runwright.started_by"] for span in receiver.at(path[0])} == {"tick"}


def test_a_program_keeps_its_own_tracer_and_loads_nothing_unasked(receiver, home):
    script = """if True:
        import sys
        from runwright import Runwright
        with Runwright() as client:
            client.tools.call("nowhere", "tool", {})
        print("opentelemetry.sdk" in sys.modules)
        from opentelemetry import trace
        assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)
    """
    for env, is_loaded in (({}, False), (receiver.env | {"OTEL_SERVICE_NAME": "mine"}, True)):
        printed = subprocess.check_output(
            [sys.executable, "-c", script], env=environment(home, env)
        )
        assert printed.split()[-1].decode() == str(is_loaded)
    assert receiver.at("execute_tool nowhere.tool")[0].facts["error.type"] == "not_found"
    assert '"mine"' in str(receiver.requests[0].resource_spans[0].resource)


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"OTEL_SDK_DISABLED": "True"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "console"}, "only OTLP over HTTP"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "only OTLP over HTTP"),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "0"}, "an OTEL_ variable is bad"),
    ],
)
def test_variables_turn_traces_off_or_get_a_message(receiver, home, env, said):
    ran = run_cli(home, "tools", "call", "nowhere", "tool", env=receiver.env | env)
    assert "nowhere" in ran.stdout + ran.stderr and not receiver.requests
    assert said in ran.stderr and bool(said) == ("No traces" in ran.stderr)


def test_a_mistyped_header_is_reported_without_its_key(receiver, home):
    env = receiver.env | {"OTEL_EXPORTER_OTLP_HEADERS": f"Authorization: Bearer {PRIVATE}"}
    ran = run_cli(home, "tools", "call", "nowhere", "tool", env=env)
    assert PRIVATE not in ran.stderr and "NAME=VALUE" in ran.stderr


def test_a_missing_extra_or_receiver_is_reported_and_stops_no_work(receiver, home, tmp_path):
    (script := tmp_path / "without_extra.py").write_text(
        "import sys\nfrom runwright.cli.main import main\n"
        "sys.modules.pop('runwright.tracing.export', None)\n"
        "sys.modules['opentelemetry.sdk.trace'] = None\nmain()"
    )
    command = [sys.executable, script, "doctor", "--json"]
    ran = subprocess.run(command, env=environment(home, receiver.env), capture_output=True)
    (check,) = (each for each in json.loads(ran.stdout)["checks"] if each["name"] == "traces")
    assert ran.returncode == 0 and b"runwright[otel]" in ran.stderr
    assert check["status"] == "warning" and "runwright[otel]" in check["detail"]

    Shop(home)
    down = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    ran = run_cli(home, "tools", "call", "shop", "look", env=down)
    assert ran.returncode == 0 and "Failed to export" in ran.stderr
