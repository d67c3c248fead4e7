"""Traces, as a real OTLP receiver takes them: Arize Phoenix, in a network with only loopback."""

import os
import subprocess
import sys

import anyio
import httpx2
import platformdirs
import pytest
from filelock import FileLock
from mcp_types import ElicitResult
from uv import find_uv_bin

from tests.approvals.support import Shop, post, source
from tests.hosts.terminal import only_loopback
from tests.support.server import eventually, serve
from tests.support.services import Service

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]

VERSION = "20.26.1"
VENV = platformdirs.user_cache_path("runwright-tests") / f"phoenix-{VERSION}"
PORT = 6006


@pytest.fixture
def phoenix(tmp_path):
    uv, python = find_uv_bin(), VENV / "bin" / "python"
    with FileLock(f"{VENV}.lock"):
        if not python.exists():
            subprocess.run([uv, "venv", "-q", "--python", sys.executable, VENV], check=True)
        # This Phoenix doesn't start with a newer SDK.
        wanted = [f"arize-phoenix=={VERSION}", "opentelemetry-sdk<1.46"]
        subprocess.run([uv, "pip", "install", "-q", "--python", python, *wanted], check=True)
    env = {"HOME": str(tmp_path), "PHOENIX_HOST": "127.0.0.1", "PHOENIX_PORT": str(PORT)}
    env |= {"PHOENIX_TELEMETRY_ENABLED": "false", "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false"}
    service = Service(tmp_path, PORT, [VENV / "bin" / "phoenix", "serve"], "/healthz", env=env)
    with only_loopback():
        try:
            service.start()
            yield service
        finally:
            service.stop()


@pytest.mark.timeout(900)
def test_an_approved_write_is_one_trace(phoenix, home):
    shop = Shop(home)

    def stored_spans():
        found = httpx2.get(f"{phoenix.url}/v1/projects/default/spans", verify=False).json()["data"]
        return found if "tools/call code_run" in {each["name"] for each in found} else None

    async def approve(_context, _params):
        return ElicitResult(action="accept", content={"decision": "approve"})

    async def send():
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": phoenix.url}
        async with serve(home, env=env, dialog=approve) as agent:
            await agent.call("code_run", code=source(f"await {post('private-words')}"))
        return await eventually(stored_spans)

    spans = anyio.run(send)
    assert shop.posts == ["private-words"] and "private-words" not in str(spans)
    by_id = {each["context"]["span_id"]: each for each in spans}
    (span,) = [each for each in spans if each["name"] == "approval"]
    path = [span["name"]]
    while span := by_id.get(span["parent_id"]):
        path.insert(0, span["name"])
    assert path == ["tools/call code_run", "code", "execute_tool shop.post", "approval"]
