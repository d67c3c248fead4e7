import asyncio

import pytest

from runwright import AsyncRunwright, InvalidInput, Unavailable
from runwright.testing import Answer
from tests.evals.support import number_in, numbered_cases, solve
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

MODELS = ["acme/small", "acme/large"]


@pytest.fixture
async def client(home, server):
    async with AsyncRunwright(home=home, retry_delay=0, **server.settings) as client:
        yield client


async def test_modes_are_compared_without_seeing_the_check(home, server, database_url):
    async with AsyncRunwright(home=home, database_url=database_url, **server.settings) as client:
        report = await client.evals.run(
            numbered_cases(4), modes=["single", "cascade", "collective"], models=MODELS
        )
    small, large, cascade, collective = report.variants
    assert [score.pass_rate for score in (small, large, cascade)] == [0.5, 1, 1]
    assert collective.passed + collective.failed == 4
    # The cascade asks again only for the two odd cases; the collective has two members and a merge.
    assert len(server.requests) == 4 + 4 + (4 + 2) + 4 * 3
    assert not any("hidden" in str(request.body) for request in server.requests)
    assert report.cost_usd == pytest.approx(server.bill, abs=1e-7)
    assert sum(score.cost_usd for score in report.variants) == pytest.approx(report.cost_usd)
    assert 0 < small.cost_usd < large.cost_usd < collective.cost_usd


async def test_provider_errors_are_not_wrong_answers(client, server):
    server.script = lambda request: Answer.error(503) if number_in(request) == 3 else solve(request)
    report = await client.evals.run(numbered_cases(4), models=MODELS[:1], repeat=2)
    assert (report.total, report.passed, report.failed, report.errors) == (8, 4, 2, 2)
    assert report.variants[0].pass_at_k == pytest.approx({1: 2 / 3, 2: 2 / 3})
    assert "503" in report.cases[-1].detail and report.is_complete
    report = await client.evals.run(numbered_cases(4)[3:], models=MODELS[:1])
    assert (report.status, report.errors, report.variants[0].pass_rate) == ("failed", 1, None)


async def test_one_budget_holds_for_the_whole(client, server):
    server.script = lambda request: Answer(solve(request).text, completion_tokens=100)
    report = await client.evals.run(
        numbered_cases(20), models=MODELS[1:], max_usd=0.01, max_tokens=100
    )
    assert 0.005 < server.bill <= 0.01
    assert report.passed == len(server.requests) and report.skipped == 20 - report.passed
    assert report.variants[0].pass_rate == 1 and not report.is_complete


async def test_a_check_may_ask_a_model_and_its_failure_is_an_error(client, server):
    server.script = lambda request: Answer.error(400) if request.text == "down" else request.text
    check = "from sandbox_py import spawn\nassert await spawn(answer) == 'yes'"
    samples = [{"id": "a", "answer": answer} for answer in ("yes", "no", "down")]
    report = await client.evals.run([{"id": "a", "task": "t", "check": check}], samples=samples)
    assert [result.outcome for result in report.cases] == ["passed", "failed", "error"]
    assert report.cost_usd == pytest.approx(server.bill, abs=1e-7) and server.bill > 0


async def test_nothing_is_spent_on_an_eval_that_cannot_work(client, server):
    cases = numbered_cases(2)
    other = await client.evals.run(
        [cases[0] | {"id": "other"}], samples=[{"id": "other", "answer": ""}]
    )
    for suite, options, cause in [
        ([*cases, {"id": "x"}], {"limit": 1}, "item 3"),
        (cases, {"models": ["acme/small", "acme/none"]}, "acme/none"),
        (cases, {"max_usd": 6}, "MAX_USD_PER_RUN"),
        (cases, {"baseline": other}, "same suite"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await client.evals.run(suite, **options)
    assert not server.requests


async def test_with_no_jail_nothing_is_spent(home, server):
    async with AsyncRunwright(home=home, sandbox="seatbelt", **server.settings) as client:
        with pytest.raises(Unavailable):
            await client.evals.run(numbered_cases(1))
    assert not server.requests


async def test_it_is_one_run_with_progress_and_cancelling_keeps_the_results(
    client, server, make_app
):
    server.script = lambda request: Answer.hang() if number_in(request) == 3 else solve(request)
    running = asyncio.create_task(client.evals.run(numbered_cases(4)))
    runs = make_app().runs
    (listed,) = await eventually(lambda: runs.recent(client.user))

    async def three_are_done():
        done = (await runs.status(client.user, listed.run_id)).progress.percent == 75
        return done and len(server.requests) == 4

    await eventually(three_are_done)
    assert [run.kind for run in await runs.recent(client.user)] == ["eval"]
    await runs.cancel(client.user, listed.run_id)
    report = await running
    assert (report.status, report.passed, report.done, report.total) == ("canceled", 3, 3, 4)

    async def is_aborted():
        return any(request.aborted for request in server.requests)

    await eventually(is_aborted)
