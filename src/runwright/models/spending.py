"""Queries that sum up the ledger by account, by label and by day."""

from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import Case, Connection, Select, bindparam, case, func, select

from runwright.clock import now
from runwright.models.accounts import DailySpend, Spend
from runwright.models.ledger import TOTALS
from runwright.models.prices import to_usd
from runwright.store.tables.ledger import accounts, charges

_TOTALS = accounts.c[TOTALS]
_BALANCES = select(accounts.c.id, *_TOTALS).where(
    accounts.c.id.in_(bindparam("ids", expanding=True))
)


def balances(connection: Connection, ids: Collection[str]) -> dict[str, Spend]:
    """Returns what each account has spent, including the accounts below it."""
    rows = connection.execute(_BALANCES, {"ids": list(ids)})
    return {id: _spend(*totals) for id, *totals in rows}


def total_spend(connection: Connection, ids: Select[str]) -> Spend:
    """Returns what the accounts that a query selects have spent together."""
    sums = select(*(func.coalesce(func.sum(total), 0) for total in _TOTALS))
    return _spend(*connection.execute(sums.where(accounts.c.id.in_(ids))).one())


def spend_by_label(connection: Connection, account_id: str) -> dict[str, Spend]:
    """Returns an account's spending by the labels of its calls and of its child accounts."""
    own = select(
        charges.c.label,
        charges.c.amount,
        _amount_if("open"),
        _amount_if("unknown"),
        charges.c.prompt_tokens,
        charges.c.completion_tokens,
        case((charges.c.unpriced, 1), else_=0),
    ).where(charges.c.account_id == account_id)
    below = select(accounts.c.label, *_TOTALS).where(accounts.c.parent_id == account_id)
    amounts: defaultdict[str, list[list[int]]] = defaultdict(list)
    for label, *row in connection.execute(own.union_all(below)):
        amounts[label].append(row)
    return {label: _spend(*map(sum, zip(*rows, strict=True))) for label, rows in amounts.items()}


def spend_by_day(connection: Connection, user: str, days: int | None) -> list[DailySpend]:
    """Returns a user's spending by UTC day and model, oldest first. None means all days."""
    query = (
        select(
            charges.c.day,
            charges.c.model,
            func.count().label("calls"),
            func.sum(charges.c.prompt_tokens).label("prompt_tokens"),
            func.sum(charges.c.completion_tokens).label("completion_tokens"),
            func.sum(charges.c.amount).label("nanos"),
            func.sum(_amount_if("settled")).label("settled"),
        )
        .where(charges.c.owner == user)
        .group_by(charges.c.day, charges.c.model)
        .order_by(charges.c.day, charges.c.model)
    )
    if days is not None:
        query = query.where(charges.c.day > (now().date() - timedelta(days)).isoformat())
    return [
        DailySpend(
            **row._mapping,
            usd=to_usd(row.nanos),
            unconfirmed=to_usd(row.nanos - row.settled),
        )
        for row in connection.execute(query)
    ]


def _amount_if(state: str) -> Case[int]:
    return case((charges.c.state == state, charges.c.amount), else_=0)


def _spend(
    charged: int, reserved: int, unknown: int, prompt: int, completion: int, unpriced_calls: int
) -> Spend:
    return Spend(
        prompt_tokens=prompt,
        completion_tokens=completion,
        usd_estimate=to_usd(charged),
        usd_reserved=to_usd(reserved),
        billed=to_usd(charged - reserved - unknown),
        unconfirmed=to_usd(reserved + unknown),
        unpriced_calls=unpriced_calls,
    )
