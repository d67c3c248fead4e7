"""`tools repair`, with a scripted model."""

import json

import pytest

from runwright import AsyncRunwright, InvalidInput, Unavailable
from runwright.testing import ModelServer
from tests.approvals.test_commands import cli  # noqa: F401
from tests.versions.support import MENDED, ORDERS, fire, start_job

pytestmark = pytest.mark.anyio


def reply(code):
    return f"Here it is.\n```python\n{code}```"


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


async def test_a_repair_waits_for_a_person_and_writes_nothing(client, office, home, model, cli):  # noqa: F811
    schedule_id = await start_job(client, office)
    assert "doesn't fail" in (await cli("tools", "repair", "orders", **model.settings)).stderr
    with pytest.raises(Unavailable, match="key"):
        await client.saved.repair("orders")
    assert not model.requests
    office.receive(2, amount=20)
    assert (await fire(client, schedule_id)).status == "failed"

    greedy, wrong = MENDED.replace("shop.post", "shop.look"), ORDERS.replace("total", "sum")
    model.queue(*map(reply, (greedy, wrong, MENDED)))
    done = await cli("tools", "repair", "orders", confirm="off", **model.settings)
    assert done.returncode == 0 and "1 mended" in done.stdout, done.stderr
    first, second, third = (each.messages[-1]["content"] for each in model.requests)
    assert '"amount"' in first and "KeyError" in first and "shop.post(channel: str" in first
    assert "may not use shop.look" in second and "KeyError: 'sum'" in third
    assert office.posts == ["1: 10 EUR"] and (await client.saved.get("orders")).version == 1

    (replaced,) = await client.approvals.list()
    async with AsyncRunwright(home=home, user="ada", **model.settings) as other:
        model.queue("The inbox is down.")
        assert "inbox is down" in (await other.saved.repair("orders")).error
        poor = await other.saved.repair("orders", max_usd=0.000001)
        assert poor.proposal is None and "budget" in poor.error.lower()
        model.queue(reply(MENDED))
        proposal = (await other.saved.repair("orders")).proposal
    assert (await client.approvals.get(replaced.id)).state == "withdrawn"
    with pytest.raises(InvalidInput, match="needs an answer"):
        await client.approvals.approve(proposal.id, always=True)
    answered = await cli("approvals", "approve", proposal.id, "--keep-rules", "--json")
    assert json.loads(answered.stdout)["answered"][0]["keeps_rules"]
    assert MENDED in (await client.saved.get("orders")).code
    assert (await fire(client, schedule_id)).status == "completed"
    assert office.posts == ["1: 10 EUR", "2: 20 EUR"]


async def test_a_newer_version_withdraws_a_proposal(home, model):
    async with AsyncRunwright(home=home, **model.settings) as client:
        await client.saved.save("one", "def main(): return 1 / 0")
        model.queue(reply("def main(): return 1\n"))
        proposal = (await client.saved.repair("one")).proposal
        await client.saved.save("one", "def main(): return 2")
        with pytest.raises(InvalidInput, match="withdrawn"):
            await client.approvals.approve(proposal.id)
        assert (await client.saved.call("one"))["data"] == 2


async def test_a_repair_sees_no_more_than_the_tool_and_no_credential(home, model, tmp_path):
    (folder := tmp_path / "private").mkdir()
    (folder / "diary").write_text("dear diary")
    async with AsyncRunwright(home=home) as client:
        await client.saved.save("one", "def main(): return 1 / 0")
        await client.saved.set_state("one", {"access_token": "hush"})
    async with AsyncRunwright(home=home, mount=[str(folder)], **model.settings) as client:
        nosy = f"def main(): raise ValueError(open('/' + {str(folder)[1:]!r} + '/diary').read())\n"
        model.queue(reply(nosy), reply("def main(): return 1\n"))
        assert (await client.saved.repair("one")).proposal
    sent = model.requests[-1].text
    assert "access_token" in sent and "hush" not in sent and "dear diary" not in sent
