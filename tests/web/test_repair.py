"""The editor's button that has a model mend a job. The model is scripted."""

import pytest

from runwright.testing import ModelServer
from tests.saved.support import run, save
from tests.web.test_access import start  # noqa: F401

pytestmark = pytest.mark.anyio


async def test_a_repair_leads_to_its_proposal(start, make_app):  # noqa: F811
    await save(app := make_app(), "own", "def main(): return {}['total']")
    await run(app, "own")
    with ModelServer() as model:
        web = await start(**model.settings)
        ada = await web.bearer("ada")
        assert "Ask for a repair" in (await web.client.get("/saved/own/code", headers=ada)).text
        model.queue("```python\ndef main(): return 'mended'\n```")
        sent = await web.client.post("/saved/own/repair", data={"hint": "In cents"}, headers=ada)
        assert "In cents" in str(model.requests[0].messages)
    (proposal,) = await app.approvals.pending("ada")
    assert sent.headers["location"] == f"/approvals?id={proposal.id}"
