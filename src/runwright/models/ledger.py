"""The ledger, which reserves money before a model call spends it.

A call's worst case is charged in one transaction to its account, to every account above that and to
its user's day. The charge is corrected once the cost is known, so a crash can only overcount.
"""

import asyncio
import bisect
import contextlib
import functools
import uuid
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Row, Select, Update, bindparam, insert, or_, select, update

from runwright.clock import now
from runwright.models.accounts import Account
from runwright.models.chat import BudgetExceeded
from runwright.models.prices import Cost, Price, format_usd, to_nanos, to_usd
from runwright.settings.models import MIN_OUTPUT_TOKENS
from runwright.store.database import Database, upsert
from runwright.store.tables.ledger import accounts, charges

OVERDRAWN = (
    "The provider billed more than its prices allow, and the budget is spent. If it lists no "
    "prices, state them in RUNWRIGHT_MODEL_PRICES."
)

TOTALS = ("charged", "reserved", "unknown", "prompt_tokens", "completion_tokens", "unpriced_calls")
# Reasoning gets only a share of what is left, so that the run's other calls can be paid too.
REASONING_SHARE = 1 / 3
UNCONFIRMED_AT_ONCE = 200
SETTLED_WITHIN = timedelta(days=30)

_NEW_ACCOUNT = insert(accounts)
_NEW_CHARGE = insert(charges)
_FIND_CHARGE = select(charges.c.id).where(charges.c.id == bindparam("charge"))
_CHANGE_CHARGE = update(charges).where(
    charges.c.id == bindparam("charge"), charges.c.state == bindparam("was")
)


@dataclass(frozen=True)
class PlannedCall:
    """A call that is about to be made."""

    account: Account
    label: str | None
    model: str
    price: Price
    prompt_tokens: int
    max_tokens: int
    min_tokens: int = MIN_OUTPUT_TOKENS
    """With a lower output limit, the call isn't worth making."""
    reasoning_tokens: int = 0
    """Tokens to add to `max_tokens` for reasoning, as far as the budget has room to spare."""
    unpriced: bool = False


@dataclass
class Hold:
    """Money reserved for one call, which must ask for no more than `max_tokens`."""

    accounts: list[str]
    day: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    nanos: int = 0
    max_tokens: int = 0
    record: dict[str, str] = field(default_factory=dict)
    """The `provider` and `generation_id` under which the call's cost can be looked up."""
    closed: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(frozen=True)
class UnconfirmedCharge:
    id: str
    generation_id: str
    created_at: datetime


def open_account(
    connection: Connection, account: Account, max_usd: float, label: str | None = None
) -> None:
    """Creates an account with a ceiling. The parent's statement lists it under `label`."""
    parent = account.ancestors[-1] if account.ancestors else None
    row = {"id": account.id, "owner": account.user, "parent_id": parent, "label": label}
    connection.execute(_NEW_ACCOUNT, row | {"ceiling": to_nanos(max_usd)})


class Ledger:
    def __init__(self, db: Database, max_usd_per_day: float) -> None:
        self._daily_ceiling = to_nanos(max_usd_per_day)
        self._db = db
        self._write = db.retrying(db.write)
        self._open: dict[str, Hold] = {}
        self._opened_day: dict[str, str] = {}

    async def reserve(self, planned: PlannedCall) -> Hold:
        """Reserves a call's worst case, with a lower output limit if only that fits.

        Calls in flight usually give back most of what they reserved. So if an account is short and
        this process has such calls on it, the new call waits for them before it is lowered or
        refused.
        """
        account, day = planned.account, now().date().isoformat()
        hold = Hold([*account.ancestors, account.id, _day_account(day, account.user)], day)
        if self._opened_day.get(account.user) != day:
            # This needs its own transaction, since it would break the order of a hold's locks.
            await self._write(_open_day, hold.accounts[-1], account.user)
            self._opened_day[account.user] = day
        try:
            while ahead := await self._try_to_hold(planned, hold):
                await ahead.closed.wait()
        except BudgetExceeded:
            self._forget(hold)  # A try whose commit failed may have left the hold open.
            raise
        except BaseException:
            await self.settle(hold, Cost(0))
            raise
        return hold

    async def settle(self, hold: Hold, cost: Cost | None) -> None:
        """Books a call's cost. With None the cost is unknown, and the whole hold stays charged."""
        try:
            await self._write(_settle, hold, cost)
        finally:
            self._forget(hold)

    async def save_record(self, hold: Hold) -> None:
        """Stores `hold.record` now, so that the call can be settled even after a crash."""
        change = {"charge": hold.id, "was": "open"} | hold.record
        await self._write(lambda connection: connection.execute(_CHANGE_CHARGE, change).close())

    async def unconfirmed(
        self, user: str, provider: str, longest_call: timedelta
    ) -> list[UnconfirmedCharge]:
        """Returns the newest calls that ended at an unknown cost, and that `provider` may know."""
        query = (
            select(charges.c.id, charges.c.generation_id, charges.c.created_at)
            .where(charges.c.provider == provider, charges.c.owner == user)
            .where(or_(charges.c.state == "unknown", charges.c.created_at < now() - longest_call))
            .where(charges.c.created_at > now() - SETTLED_WITHIN)
            .order_by(charges.c.created_at.desc())
            .limit(UNCONFIRMED_AT_ONCE)
        )
        rows = await self._db.read(lambda connection: connection.execute(query).all())
        return [UnconfirmedCharge(*row) for row in rows]

    async def confirm(self, charge: UnconfirmedCharge, cost: Cost) -> None:
        await self._write(_confirm, charge.id, cost)

    def _forget(self, hold: Hold) -> None:
        self._open.pop(hold.id, None)
        hold.closed.set()

    async def _try_to_hold(self, planned: PlannedCall, hold: Hold) -> Hold | None:
        writing = asyncio.ensure_future(self._write(self._hold, planned, hold))
        try:
            return await asyncio.shield(writing)
        except asyncio.CancelledError:
            # Let the transaction end first, or it could land after the caller has undone it.
            with contextlib.suppress(Exception):
                await asyncio.wait_for(writing, timeout=5)
            raise

    def _hold(self, connection: Connection, planned: PlannedCall, hold: Hold) -> Hold | None:
        """Charges the accounts and fills in `hold`, or returns another hold to wait for."""
        rows = _lock(connection, hold.accounts)
        if len(rows) < len(hold.accounts):
            raise BudgetExceeded("This run's account is closed, so it can spend nothing more.")
        if hold.max_tokens and connection.scalar(_FIND_CHARGE, {"charge": hold.id}):
            return None  # An earlier try was committed just as the connection broke.
        hold.nanos = 0  # If an earlier try was undone, no call should wait for this hold.
        if any(row.ceiling is not None and self._room(row) < 0 for row in rows):
            raise BudgetExceeded(OVERDRAWN)
        tightest = min(rows, key=self._room)
        room = max(0, self._room(tightest))
        max_tokens = _affordable_tokens(planned, room, planned.max_tokens)
        if max_tokens < planned.max_tokens:
            for other in list(self._open.values()):
                if other is not hold and other.nanos and tightest.id in other.accounts:
                    return other
            if max_tokens < planned.min_tokens:
                raise self._refusal(planned, tightest, room)
        elif planned.reasoning_tokens:
            needed = planned.price.nanos(planned.prompt_tokens, max_tokens)
            share = needed + int((room - needed) * REASONING_SHARE)
            max_tokens = _affordable_tokens(planned, share, max_tokens + planned.reasoning_tokens)
        hold.max_tokens = max_tokens
        hold.nanos = planned.price.nanos(planned.prompt_tokens, max_tokens)
        charge = {
            "id": hold.id,
            "owner": planned.account.user,
            "account_id": planned.account.id,
            "label": planned.label,
            "model": planned.model,
            "day": hold.day,
            "state": "open",
            "amount": hold.nanos,
            "unpriced": planned.unpriced,
            "created_at": now(),
        }
        connection.execute(_NEW_CHARGE, charge)
        held = {"charged": hold.nanos, "reserved": hold.nanos}
        _add(connection, hold.accounts, held | {"unpriced_calls": int(planned.unpriced)})
        self._open[hold.id] = hold
        return None

    def _room(self, account: Row[Any]) -> int:
        ceiling = self._daily_ceiling if account.ceiling is None else account.ceiling
        return int(ceiling - account.charged)

    def _refusal(self, planned: PlannedCall, account: Row[Any], room: int) -> BudgetExceeded:
        if account.ceiling is None:
            name, ceiling = "daily budget", self._daily_ceiling
            fix = "Wait for the next UTC day, or raise RUNWRIGHT_MAX_USD_PER_DAY"
        else:
            name = "budget" if account.id == planned.account.id else "parent run's budget"
            ceiling, fix = account.ceiling, "Raise max_usd, or use a cheaper model"
        needed = planned.price.nanos(planned.prompt_tokens, planned.min_tokens)
        return BudgetExceeded(
            f"The {name} of {format_usd(to_usd(ceiling))} has {format_usd(to_usd(room))} left, and "
            f"the shortest reply from {planned.model} may cost {format_usd(to_usd(needed))}. {fix}."
        )


def _open_day(connection: Connection, id: str, user: str) -> None:
    day = upsert(connection, accounts).on_conflict_do_nothing()
    connection.execute(day, {"id": id, "owner": user})


def _day_account(day: str, user: str) -> str:
    return f"{day}:{user}"


def _affordable_tokens(planned: PlannedCall, room: int, most: int) -> int:
    cost = functools.partial(planned.price.nanos, planned.prompt_tokens)
    return bisect.bisect_right(range(1, most + 1), room, key=cost)


def _settle(connection: Connection, hold: Hold, cost: Cost | None) -> None:
    if cost:
        _book(connection, hold.id, hold.accounts, "open", hold.nanos, cost)
        return
    change = {"charge": hold.id, "was": "open", "state": "unknown"} | hold.record
    if connection.execute(_CHANGE_CHARGE, change).rowcount:
        _move(connection, hold.accounts, {"reserved": -hold.nanos, "unknown": hold.nanos})


def _confirm(connection: Connection, id: str, cost: Cost) -> None:
    charge = connection.execute(select(charges).where(charges.c.id == id).with_for_update()).one()
    if charge.state == "settled":
        return
    payers, account = [_day_account(charge.day, charge.owner)], charge.account_id
    while account:
        payers.append(account)
        account = connection.scalar(select(accounts.c.parent_id).where(accounts.c.id == account))
    _book(connection, id, payers, charge.state, charge.amount, cost)


def _book(
    connection: Connection, id: str, payers: list[str], was: str, held: int, cost: Cost
) -> None:
    """Replaces a charge's worst case with its real cost, unless that has been done."""
    tokens = {"prompt_tokens": cost.prompt_tokens, "completion_tokens": cost.completion_tokens}
    settled = {"state": "settled", "amount": cost.nanos, "provider": None, "generation_id": None}
    if connection.execute(_CHANGE_CHARGE, {"charge": id, "was": was} | settled | tokens).rowcount:
        part = "reserved" if was == "open" else "unknown"
        _move(connection, payers, {"charged": cost.nanos - held, part: -held} | tokens)


def _move(connection: Connection, ids: list[str], amounts: dict[str, int]) -> None:
    """Adds amounts to the accounts' totals, after locking the rows where that is needed."""
    if connection.dialect.name != "sqlite":
        _lock(connection, ids)
    _add(connection, ids, amounts)


def _add(connection: Connection, ids: list[str], amounts: dict[str, int]) -> None:
    more = {f"more_{name}": amounts.get(name, 0) for name in TOTALS}
    connection.execute(_statements(len(ids))[1], _numbered(ids) | more)


def _lock(connection: Connection, ids: list[str]) -> list[Row[Any]]:
    return list(connection.execute(_statements(len(ids))[0], _numbered(ids)))


def _numbered(ids: list[str]) -> dict[str, Any]:
    return {f"id_{at}": id for at, id in enumerate(ids)}


@functools.cache
def _statements(count: int) -> tuple[Select[Any], Update]:
    """Returns the statements that lock and add to `count` accounts.

    They name each id, since an IN list would be compiled again on every call.
    """
    among = or_(*(accounts.c.id == bindparam(f"id_{at}") for at in range(count)))
    sums = {name: accounts.c[name] + bindparam(f"more_{name}") for name in TOTALS}
    # Rows are locked in one order, so that two transactions can't wait for each other.
    lock = select(accounts).where(among).order_by(accounts.c.id).with_for_update()
    return lock, update(accounts).where(among).values(sums)
