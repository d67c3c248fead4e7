"""What the model is told of its world, and what strict providers demand of the conversation."""

import threading
import venv
from dataclasses import replace
from datetime import datetime

import pytest

from runwright.models.picker import BANDS, Needs
from runwright.testing import Answer, ModelServer
from tests.models.strict import LISTS
from tests.planner.support import code, finish, invoice_script, search, together
from tests.support.server import eventually

pytestmark = pytest.mark.anyio


async def test_the_model_is_told_its_world(planner_app, model, tmp_path):
    for name in ("data", "out"):
        (tmp_path / name).mkdir()
    mounts = f"{tmp_path / 'data'},{tmp_path / 'out'}:rw"
    days = [datetime.now().astimezone()]
    await planner_app(mount=mounts, plan_packages="pandas", cell_timeout=45).planner.solve(
        "ada", "Go"
    )
    days.append(datetime.now().astimezone())

    told = model.requests[0].messages[0]["content"]
    assert any(f"{day:%A, %Y-%m-%d}" in told for day in days)
    assert f"{tmp_path / 'data'} (read-only), {tmp_path / 'out'} (writable)" in told
    for fact in ("pandas", "no network", "45 seconds", "await spawn(", "30 tool calls"):
        assert fact in told


async def test_the_model_is_told_its_hosts_and_the_names_of_its_own_keys(
    planner_app, model, monkeypatch
):
    for name in ("OURS", "THEIRS"):
        monkeypatch.setenv(name, "a-long-secret-value")
    secrets = ["OURS@127.0.0.1:2", "THEIRS@127.0.0.1:3 for bob"]
    await planner_app(allow_host="127.0.0.1:1", secret=secrets).planner.solve("ada", "Go")
    told = model.requests[0].messages[0]["content"]
    assert "only 127.0.0.1:1, 127.0.0.1:2." in told and 'environ["OURS"] for 127.0.0.1:2' in told
    assert not any(text in told for text in ("no network", "THEIRS", "secret-value"))


async def test_the_model_is_told_the_packages_of_the_operators_python(planner_app, model, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    info = next(tmp_path.glob("env/lib/*/site-packages")) / "ledgerlib-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ledgerlib\nVersion: 1.0\n")
    await planner_app(python=tmp_path / "env").planner.solve("ada", "Go")
    assert "the standard library, ledgerlib." in model.requests[0].text


@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("listed", LISTS)
async def test_a_task_finishes_in_every_band_with_no_refused_request(planner_app, listed, band):
    with ModelServer(invoice_script, models=LISTS[listed], strict=True) as server:
        app = planner_app(**server.settings)
        if band != "medium":  # The planner's own pick.
            (pick,) = await app.models.pick(Needs("Post", band, tools=True))
            app = planner_app(**server.settings, planner_model=pick.model)
        result = await app.planner.solve("ada", "Post the total of my invoices")
    assert [request.refused for request in server.requests if request.refused] == []
    assert result.final_summary == "The total is 420 EUR. The post is ok."


async def test_reasoning_and_call_ids_go_back_after_a_resume_and_a_continuation(planner_app):
    with ModelServer(lambda _request: finish(), models=LISTS["own"], strict=True) as server:
        invalid = Answer(tool_calls=[("run_code", '{"code": "retu')])
        server.queue(together(search("mail"), invalid), replace(finish(), gate=threading.Event()))
        first = planner_app(**server.settings)
        run_id = (await first.planner.submit("ada", "Go")).run_id
        await eventually(lambda: len(server.requests) == 2)
        await first.runs.aclose()

        server.queue(code("return 1"))
        second = planner_app(**server.settings)
        assert await second.runs.wait("ada", run_id) == "completed"
        assert (await second.planner.solve("ada", "More", continue_run_id=run_id)).success

    _, before, after, *_, continued = server.requests
    assert [request.refused for request in server.requests if request.refused] == []
    assert after.messages == before.messages and after.messages[2]["reasoning_details"]
    assert continued.messages[2] == before.messages[2]
