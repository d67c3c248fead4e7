"""Statements from the ledger."""

from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta

from sqlalchemy import Connection, bindparam, case, func, select

from runwright.models.accounts import DailySpend, Spend
from runwright.models.prices import to_usd
from runwright.store.schema import now
from runwright.store.tables.ledger import accounts, charges

_BALANCES = select(accounts).where(accounts.c.id.in_(bindparam("ids", expanding=True)))


def balances(connection: Connection, ids: Collection[str]) -> dict[str, Spend]:
    """What accounts have spent, with the accounts below them."""
    return {
        row.id: _spend(row.prompt_tokens, row.completion_tokens, row.charged, row.reserved)
        for row in connection.execute(_BALANCES, {"ids": list(ids)})
    }


def spend_by_label(connection: Connection, account_id: str) -> dict[str, Spend]:
    own = select(
        charges.c.label,
        charges.c.prompt_tokens,
        charges.c.completion_tokens,
        charges.c.amount,
        case((charges.c.state == "open", charges.c.amount), else_=0),
    ).where(charges.c.account_id == account_id)
    below = select(
        *accounts.c["label", "prompt_tokens", "completion_tokens", "charged", "reserved"]
    ).where(accounts.c.parent_id == account_id)
    amounts: defaultdict[str, list[list[int]]] = defaultdict(list)
    for label, *row in connection.execute(own.union_all(below)):
        amounts[label].append(row)
    return {label: _spend(*map(sum, zip(*rows, strict=True))) for label, rows in amounts.items()}


def spend_by_day(connection: Connection, user: str, days: int | None) -> list[DailySpend]:
    """By UTC day and model, oldest first. `days` counts back from today; None is all of them."""
    query = (
        select(
            charges.c.day,
            charges.c.model,
            func.count().label("calls"),
            func.sum(charges.c.prompt_tokens).label("prompt_tokens"),
            func.sum(charges.c.completion_tokens).label("completion_tokens"),
            func.sum(charges.c.amount).label("nanos"),
        )
        .where(charges.c.owner == user)
        .group_by(charges.c.day, charges.c.model)
        .order_by(charges.c.day, charges.c.model)
    )
    if days is not None:
        query = query.where(charges.c.day > (now().date() - timedelta(days)).isoformat())
    return [
        DailySpend.model_validate({**row._mapping, "usd": to_usd(row.nanos)})
        for row in connection.execute(query)
    ]


def _spend(prompt_tokens: int, completion_tokens: int, charged: int, reserved: int) -> Spend:
    return Spend(
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        usd_estimate=to_usd(charged),
        usd_reserved=to_usd(reserved),
    )
