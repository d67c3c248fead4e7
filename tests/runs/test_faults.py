"""Providers that fail, stall and overcharge, and budgets that hold all the same."""

import asyncio

import pytest

from runwright import Unavailable
from runwright.runs.request import RunRequest
from runwright.testing import Answer, listed_model
from tests.support.server import eventually

pytestmark = pytest.mark.anyio


def spendthrift(request):
    return Answer("words", completion_tokens=request.max_tokens, delay=0.02)


async def test_what_is_no_answer_is_retried(ask, server):
    faults = [
        *(Answer.error(status) for status in (408, 429, 500, 502, 503, 524, 529)),
        Answer.error(402, retry_after=0),
        Answer.error_in_200(),
        Answer.no_choices(),
        Answer(body={"choices": [{"message": {"content": "half"}, "finish_reason": "error"}]}),
        Answer(body={"id": "no choices at all"}),
        Answer(body="<html>"),
        Answer(None),
        Answer(" \n"),
        Answer("lost", drop=True),
    ]
    for fault in faults:
        server.requests.clear()
        server.queue(fault, "good")
        run = await ask(models=["acme/small"])
        assert (run.merged_output, len(server.requests)) == ("good", 2), fault
        assert run.cost.usd_estimate >= server.bill - 1e-12


async def test_a_final_error_is_not_retried_and_costs_nothing(ask, server):
    for status in (400, 401, 402, 403, 404, 413, 422):
        server.requests.clear()
        server.queue(Answer.error(status, "5 times 500 is wrong"))
        run = await ask(models=["acme/small"])
        assert (run.status, len(server.requests), run.cost.usd_estimate) == ("failed", 1, 0)
        assert f"error {status}: 5 times" in run.error


async def test_retry_after_is_honoured_and_then_another_model_tried(ask, app, server):
    server.queue(Answer.error(429, retry_after=0.4), Answer.error(503), Answer.error(503))
    run = await ask()
    first, second, *_ = server.requests
    assert second.received_at - first.received_at >= 0.4
    assert [request.model for request in server.requests] == ["acme/large"] * 3 + ["bolt/large"]
    assert "bolt/large answered in place of acme/large" in run.summary
    types = [event.type for event in await app.runs.events("ada", run.run_id)]
    assert (types.count("retry"), types.count("fallback")) == (2, 1)
    newest = await app.runs.events("ada", run.run_id, last=2)
    assert [event.type for event in newest] == types[-2:]


async def test_a_cut_off_answer_is_marked(ask, server):
    server.queue("long " * 100)
    run = await ask(max_tokens=20)
    assert run.data["cut_off"] and run.nodes[0].detail["cut_off"] and "cut off" in run.summary


@pytest.mark.parametrize("limit", ["node_timeout_seconds", "run_timeout_seconds"])
async def test_a_timeout_aborts_the_call_and_leaves_it_charged(ask, make_app, server, limit):
    server.queue(Answer.hang())
    server.strict = False  # It bills the whole reply, and keeps no record to settle from.
    run = await ask(on=make_app(**server.settings, **{limit: 3}), models=["acme/small"])
    assert run.status == "failed" and limit.upper() in run.error
    assert run.cost.usd_estimate > server.bill > 0 == run.cost.usd_reserved

    async def aborted():
        return server.requests[0].aborted

    await eventually(aborted)


async def test_the_key_reaches_no_result_log_or_file(ask, app, server, home, caplog):
    caplog.set_level("DEBUG", "runwright")
    key = server.api_key
    server.queue(Answer.error(500, f"bad {key}"), Answer.error(401, f"bad {key}"), f"it is {key}")
    run = await ask()
    await app.runs.result("ada", run.run_id)
    assert server.requests[0].headers["authorization"] == f"Bearer {key}"
    assert run.merged_output == "it is [key]"
    assert key not in caplog.text
    assert not [f for f in home.rglob("*") if f.is_file() and key.encode() in f.read_bytes()]


async def test_without_a_key_the_refusal_says_what_to_set(make_app):
    app = make_app()
    with pytest.raises(Unavailable, match="OPENROUTER_API_KEY"):
        await app.runs.create("ada", RunRequest(task="t"))


async def test_the_bill_stays_under_the_ceiling(ask, make_app, server, database_url):
    app = make_app(**server.settings, database_url=database_url, retry_delay=0)
    server.script = spendthrift
    for max_usd in (0.001, 0.02, 0.1):
        server.requests.clear()
        server.queue(Answer("lost", completion_tokens=10**6, drop=True))
        run = await ask(on=app, mode="collective", collectiveCount=5, max_usd=max_usd)
        assert max_usd / 2 < server.bill <= run.cost.usd_estimate + 1e-12
        assert run.cost.usd_estimate <= max_usd
    assert float(server.requests[0].body["provider"]["max_price"]["completion"]) > 0


async def test_members_wait_for_room_rather_than_fail(ask, server):
    run = await ask(mode="collective", max_usd=0.07)
    assert {node.status for node in run.nodes} == {"completed"}
    assert {request.max_tokens for request in server.requests} == {4096}


async def test_a_run_that_can_afford_nothing_is_canceled_unpaid(ask, server):
    run = await ask(max_usd=0)
    assert (run.status, run.error_code, server.requests) == ("canceled", "budget_exceeded", [])
    assert "max_usd" in run.error


async def test_the_dearest_listed_price_is_reserved(ask, server):
    model = listed_model("odd/model", 1, 2)
    model["pricing"] |= {"request": "0.001", "overrides": [{"completion": "0.00002"}]}
    server.models.append(model)
    await ask(models=["odd/model"], max_usd=0.011)
    assert 480 < server.requests[0].max_tokens < 500


async def test_a_missing_cost_is_worked_out_from_tokens(ask, server):
    server.queue(Answer("fine", report_cost=False))
    assert (await ask()).cost.usd_estimate == pytest.approx(server.bill)


async def test_usage_of_zeros_is_no_proof_that_a_call_was_free(ask, server):
    usage = {"prompt_tokens": 0, "completion_tokens": 0}
    server.queue(Answer(body={"choices": [{"message": {"content": "fine"}}], "usage": usage}))
    assert (await ask()).cost.usd_estimate > server.bill > 0


async def test_a_model_that_bills_with_no_listed_price_is_stopped_at_the_ceiling(ask, server):
    server.models.append({"id": "proxy"})
    server.queue(Answer(body={"choices": [], "usage": {"cost": 0.02}}))
    run = await ask(models=["proxy"], max_usd=0.01)
    assert (run.error_code, len(server.requests)) == ("budget_exceeded", 1)


async def test_a_key_that_comes_back_escaped_is_blanked_too(ask, server):
    key = server.api_key.replace("-", "\\u002d")
    server.queue(Answer(body='{"choices": [{"message": {"content": "KEY"}}]}'.replace("KEY", key)))
    assert (await ask()).merged_output == "[key]"


async def test_first_calls_of_a_day_wait_for_no_lock(ask, make_app, server, postgres_url, caplog):
    app = make_app(**server.settings, database_url=postgres_url)
    options = {"on": app, "mode": "collective", "collectiveCount": 5}
    runs = await asyncio.gather(*(ask(user=f"user{n}", **options) for n in range(3)))
    assert {run.status for run in runs} == {"completed"} and "deadlock" not in caplog.text


async def test_each_user_has_a_daily_ceiling_across_processes(ask, make_app, server, database_url):
    settings = {**server.settings, "database_url": database_url, "max_usd_per_day": 0.01}
    apps = [make_app(**settings), make_app(**settings)]
    server.script = spendthrift
    options = {"models": ["acme/large"], "max_tokens": 200}
    runs = await asyncio.gather(*(ask(on=app, **options) for app in apps * 4))
    assert 0.006 < server.bill <= 0.01
    assert any("RUNWRIGHT_MAX_USD_PER_DAY" in (run.error or "") for run in runs)
    (day,) = await apps[0].models.spending("ada")
    assert (day.model, day.calls) == ("acme/large", len(server.requests))
    assert day.usd == pytest.approx(server.bill)
    assert (await ask(on=apps[0], user="bob", **options)).status == "completed"
