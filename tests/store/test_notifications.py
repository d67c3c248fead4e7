import asyncio

import pytest
from sqlalchemy import func, insert, select, text

from runwright.errors import DatabaseDown
from runwright.store.notifications import notify
from runwright.store.tables.tools import provider_accounts

pytestmark = pytest.mark.anyio

NEVER = 3600


def add(connection, name, topic="accounts"):
    connection.execute(insert(provider_accounts).values(owner="ada", provider=name, account_id="1"))
    notify(connection, topic)


def count(connection):
    return connection.scalar(select(func.count()).select_from(provider_accounts))


def end_other_connections(connection):
    others = "datname = current_database() AND pid <> pg_backend_pid()"
    connection.execute(
        text(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
    )


@pytest.mark.parametrize("same_process", [True, False])
async def test_no_change_is_missed(make_app, database_url, same_process):
    waiter = make_app(database_url=database_url).db
    writer = waiter if same_process else make_app(database_url=database_url).db
    written = 0
    async with asyncio.timeout(60):
        async for _ in waiter.changes("accounts", every=NEVER):
            assert await waiter.read(count) == written
            if written == 20:
                break
            await writer.write(add, str(written))  # Between the read and the wait.
            written += 1


async def test_another_topic_or_a_rollback_wakes_nobody(make_app):
    db = make_app().db

    def fail(connection):
        add(connection, "lost")
        raise ValueError("rolled back")

    ours, other = db.changes("accounts", every=NEVER), db.changes("other", every=NEVER)
    await anext(ours), await anext(other)
    waiting = asyncio.ensure_future(anext(ours))
    with pytest.raises(ValueError, match="rolled back"):
        await db.write(fail)
    await db.write(add, "kept", "other")
    await anext(other)
    assert await db.read(count) == 1
    assert not waiting.done()
    waiting.cancel()


async def test_a_waiter_outlasts_the_loss_of_its_connection(make_app, postgres_url):
    waiter, writer = (make_app(database_url=postgres_url).db for _ in range(2))
    written = 0
    async with asyncio.timeout(60):
        async for _ in waiter.changes("accounts", every=NEVER):
            if await waiter.retrying(waiter.read)(count) == 3:
                break
            await writer.write(end_other_connections)
            await writer.write(add, str(written))
            written += 1


async def test_only_a_retrying_write_outlasts_an_outage(make_app, postgres_url):
    db = make_app(database_url=postgres_url).db
    attempts = []

    def cut_off_twice(connection):
        attempts.append(1)
        add(connection, "once")
        if len(attempts) <= 2:
            connection.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))

    with pytest.raises(DatabaseDown, match="reachable"):
        await db.write(cut_off_twice)
    await db.retrying(db.write)(cut_off_twice)
    assert (len(attempts), await db.read(count)) == (3, 1)


async def test_a_failed_write_is_run_once_and_raises(make_app, database_url):
    db = make_app(database_url=database_url).db
    attempts = []

    def clash(connection):
        attempts.append(1)
        add(connection, "twin"), add(connection, "twin")

    with pytest.raises(Exception, match=r"(?i)unique"):
        await db.retrying(db.write)(clash)
    assert (len(attempts), await db.read(count)) == (1, 0)
