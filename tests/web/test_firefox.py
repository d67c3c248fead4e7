"""One pass in the system's Firefox. Playwright drives only its own build, so Puppeteer does."""

import json
import shutil
from pathlib import Path

import anyio
import pytest

from runwright.testing import ModelServer
from tests.support import npm
from tests.support.server import PATIENCE_SECONDS, serve_http
from tests.web.support import FIGURE, SEALED, new_notebook, outside_world

pytestmark = pytest.mark.anyio

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
# Firefox would report to Mozilla, and look for updates and captive portals.
PREFERENCES = dict.fromkeys(
    (
        "app.normandy.enabled",
        "app.update.enabled",
        "datareporting.healthreport.uploadEnabled",
        "datareporting.policy.dataSubmissionEnabled",
        "datareporting.usage.uploadEnabled",
        "network.captive-portal-service.enabled",
        "network.connectivity-service.enabled",
        "toolkit.telemetry.enabled",
    ),
    False,
) | {"media.peerconnection.ice.loopback": True}  # Or the test's own socket would be spared.


@pytest.mark.slow
@pytest.mark.skipif(FIREFOX is None, reason="needs Firefox on PATH")
async def test_a_person_does_a_whole_job_in_firefox(home):
    with (
        ModelServer() as models,
        serve_http(home, env=models.env) as server,
        outside_world() as probe,
    ):
        async with server.connect("ada") as agent:
            source = "text = open('in.txt').read()"
            book, cells = await new_notebook(agent, source, FIGURE, probe)
            await agent.call("cell_create", sessionId=book, type="markdown", content=r"$\frac12$")
            given = {"firefox": FIREFOX, "preferences": PREFERENCES, "notebook": book}
            given |= {"url": server.url, "token": await server.token("ada")}
            given["patience"] = PATIENCE_SECONDS * 1000
            script = Path(__file__).with_name("firefox.mjs").read_text()
            command = ["node", "--input-type=module", "-e", script, json.dumps(given)]
            walk = await anyio.run_process(command, cwd=npm.install("puppeteer-core"), check=False)
            assert walk.returncode == 0, (walk.stdout + walk.stderr).decode()
            update = {"sessionId": book, "cellId": cells[0], "content": "1"}
            refusal = json.loads(
                (await agent.client.call_tool("cell_update", update)).content[0].text
            )
    assert json.dumps(f"{source}\nif text:\n    print(text.upper())")[1:-1] in json.dumps(refusal)
    assert json.loads(walk.stdout) == {
        "errors": [],
        "fraction": True,
        "output": "ABC",
        "bars": 2,
        "probe": SEALED,
        "runs": ["Übersetze die Rechnung"],
    }
