"""Stays until its callers have moved to `Database.retrying`."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from runwright.errors import DatabaseDown
from runwright.store.database import Database

__all__ = ["DatabaseDown", "write_patiently"]

P = ParamSpec("P")
T = TypeVar("T")


async def write_patiently(
    db: Database, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
) -> T:
    return await db.retrying(db.write)(change, *args, **kwargs)
