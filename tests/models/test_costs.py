"""The ledger against the provider's bill."""

import asyncio
import contextlib
import random

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine

from runwright.models.accounts import Account
from runwright.models.chat import BudgetExceeded, ModelFailed, Prompt
from runwright.models.ledger import open_account
from runwright.models.spending import balances, spend_by_day
from runwright.store.upgrade import MIGRATIONS
from runwright.testing import Answer
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

MODEL = "fern/plain"
NANO = 1e-9


def reporting(**usage):
    return Answer(body={"choices": [{"message": {"content": "fine"}}], "usage": usage})


@pytest.mark.parametrize("byok", [False, True])
async def test_the_hosts_cost_is_added_only_with_the_users_own_key(caller, server, byok):
    server.queue(Answer("fine", completion_tokens=1000, byok=byok))
    call = caller()
    await call(MODEL)
    assert (await call.spend()).billed == pytest.approx(server.bill, abs=2 * NANO)


async def test_the_fee_for_an_own_key_is_reserved_once_it_is_known(caller, server):
    server.script = lambda request: Answer("x", completion_tokens=request.max_tokens, byok=True)
    call = caller(0.0005)
    await call(MODEL, max_tokens=16)
    await call(MODEL)
    assert 0.00045 < server.bill <= 0.0005


async def test_tokens_that_only_the_total_counts_are_booked(caller, server):
    server.queue(reporting(prompt_tokens=10, completion_tokens=10, total_tokens=3010))
    reply = await caller()(MODEL)
    assert (reply.completion_tokens, reply.cost_usd) == (3000, pytest.approx(0.000601))


async def test_errors_inside_a_200_cost_nothing_at_openrouter_and_may_elsewhere(caller, server):
    server.models.append({"id": "other"})
    server.script = lambda request: Answer.error_in_200(429)
    call = caller(model_prices={"other": {"prompt": 1, "completion": 1}})
    with pytest.raises(ModelFailed):
        await call(MODEL)
    assert (len(server.requests), (await call.spend()).usd_estimate) == (3, 0)
    with pytest.raises(ModelFailed):
        await call("other")
    spend = await call.spend()
    assert spend.billed == 0 < spend.unconfirmed == spend.usd_estimate


async def test_a_late_record_gives_the_days_budget_back_in_another_process(
    caller, server, database_url
):
    settings = {"database_url": database_url, "max_usd_per_day": 0.0005, "model_attempts": 1}
    server.strict = False  # It keeps no record.
    server.queue(Answer("lost", drop=True))
    first = caller(**settings)
    with pytest.raises(ModelFailed):
        await first(MODEL)
    with pytest.raises(BudgetExceeded, match="daily budget"):
        await first(MODEL)
    (day,) = await first.app.models.spending("ada")
    assert day.billed == 0 and day.unconfirmed == day.usd > 0.00049
    await first.app.aclose()

    server.records["gen-1"] = {"total_cost": server.bill}
    second = caller(**settings)
    await second(MODEL)
    (day,) = await second.app.models.spending("ada")
    assert day.unconfirmed == 0 and day.billed == pytest.approx(server.bill, abs=2 * NANO)
    assert (await second.app.db.read(balances, [first.account.id]))[first.account.id].billed > 0


async def test_a_call_that_its_process_never_closed_is_settled_too(caller, server):
    server.queue(Answer.hang())
    stuck, other = caller(), caller(node_timeout_seconds=0.001)
    task = asyncio.create_task(stuck(MODEL))
    server.records["gen-1"] = {
        "total_cost": 0.00001,
        "is_byok": True,
        "upstream_inference_cost": 0.0002,
    }

    async def settled():
        days = await other.app.models.spending("ada")
        return days and not days[0].unconfirmed

    await eventually(settled)
    task.cancel()
    await asyncio.wait([task])
    spend = await stuck.spend()
    assert (spend.billed, spend.unconfirmed, spend.usd_reserved) == (0.00021, 0, 0)


@pytest.mark.usefixtures("cold_start")
async def test_a_ledger_of_the_first_release_tells_its_unknown_charges(
    make_app, home, database_url
):
    home.mkdir()
    url = database_url or f"sqlite:///{home / 'runwright.db'}"
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "0007")
        connection.exec_driver_sql(
            "INSERT INTO accounts VALUES ('a', 'ada', NULL, NULL, 99, 12, 0, 0, 0),"
            " ('b', 'ada', 'a', NULL, 99, 7, 0, 0, 0)"
        )
        connection.exec_driver_sql(
            "INSERT INTO charges VALUES"
            " ('1', 'ada', 'a', NULL, 'm', '2026-01-01', 'settled', 5, 0, 0, '2026-01-01'),"
            " ('2', 'ada', 'b', NULL, 'm', '2026-01-01', 'unknown', 7, 0, 0, '2026-01-01')"
        )
    engine.dispose()
    spends = await make_app(database_url=database_url).db.read(balances, ["a", "b"])
    assert (spends["a"].billed, spends["a"].unconfirmed) == (5e-9, 7e-9)
    assert (spends["b"].billed, spends["b"].unconfirmed) == (0, 7e-9)


async def test_an_unpriced_model_is_counted_as_such(caller, server):
    server.models = [{"id": "proxy"}]
    call, priced = caller(0.01), caller(model_prices={"proxy": {"prompt": 0, "completion": 0}})
    assert (await call("proxy")).unpriced and not (await priced("proxy")).unpriced
    assert (await call.spend()).describe(0.01) == "$0.00 (unpriced: no budget binds)"
    assert (await priced.spend()).describe(5) == "$0.00 of $5.00"


@pytest.mark.parametrize("seed", range(3))
async def test_no_mix_of_calls_passes_a_ceiling_or_loses_money(
    make_app, server, database_url, seed
):
    """Two processes, nested accounts, and replies that overspend, fail, hang and are cancelled."""
    dice, script_dice = random.Random(seed), random.Random(seed)
    day_limit = 0.6

    def script(request):
        tokens = script_dice.choice([1, request.max_tokens // 2, 10**6])
        return script_dice.choice(
            [
                Answer("fine", completion_tokens=tokens),
                Answer("fine", completion_tokens=tokens, report_cost=False),
                Answer("fine", reasoning_tokens=10**6),
                Answer("lost", completion_tokens=tokens, drop=True),
                Answer("slow", rest=" on", completion_tokens=tokens, delay=0.3),
                Answer.error(503),
                Answer.error_in_200(),
            ]
        )

    server.script = script
    settings = {"database_url": database_url, "max_usd_per_day": day_limit, "retry_delay": 0}
    apps = [make_app(**server.settings, **settings) for _ in range(2)]
    ceilings = {
        Account("a", "ada"): 0.3,
        Account("a1", "ada", ("a",)): 0.2,
        Account("a11", "ada", ("a", "a1")): 0.05,
        Account("a2", "ada", ("a",)): 0.2,
        Account("b", "ada"): 0.5,
    }
    for account, max_usd in ceilings.items():
        await apps[0].db.write(open_account, account, max_usd)

    def bill(account):
        return sum(r.cost_usd for r in server.requests if account.id in r.text.split())

    async def call(app, account, models, max_tokens, cancel):
        payers = " ".join([*account.ancestors, account.id])
        prompt = Prompt([{"role": "user", "content": payers}], max_tokens=max_tokens)

        async def on_text(_so_far):
            if cancel:
                task.cancel()

        task = asyncio.create_task(app.models.complete(account, models, prompt, on_text=on_text))
        with contextlib.suppress(BudgetExceeded, ModelFailed, asyncio.CancelledError):
            await task

    async def read():
        spends = await apps[0].db.read(balances, [account.id for account in ceilings])
        for account, max_usd in ceilings.items():
            spend = spends[account.id]
            assert spend.usd_estimate <= max_usd and bill(account) <= max_usd
            assert spend.billed + spend.unconfirmed == pytest.approx(spend.usd_estimate)
            assert 0 <= spend.usd_reserved <= spend.unconfirmed and spend.billed >= 0
        return spends

    models = ["anthropic/sage", "bolt/thinker", "echo/quick", MODEL]
    for _ in range(4):
        choices = [apps, list(ceilings), [dice.sample(models, 2) for _ in range(4)]]
        choices += [[None, 100, 3000], [False, True]]
        await asyncio.gather(*(call(*map(dice.choice, choices)) for _ in range(8)))
        spends = await read()
        assert all(spends[each.id].usd_estimate >= bill(each) - NANO for each in ceilings)
    assert 0.1 < server.bill <= day_limit

    async def settled():
        return not any(day.unconfirmed for day in await apps[1].models.spending("ada"))

    await eventually(settled)
    spends = await read()
    assert all(spends[a.id].billed == pytest.approx(bill(a), abs=1e-7) for a in ceilings)
    days = await apps[0].db.read(spend_by_day, "ada", None)
    assert sum(day.billed for day in days) == pytest.approx(server.bill, abs=1e-7)
