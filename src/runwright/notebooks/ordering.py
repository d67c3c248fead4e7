"""Keeps the order of a notebook's cells. Positions are far apart, so a new one fits between."""

from typing import Any

from sqlalchemy import Connection, Row, bindparam, select, update

from runwright.errors import InvalidInput
from runwright.store.tables.notebooks import cells, notebooks

AnyRow = Row[*tuple[Any, ...]]

GAP = 2**32

_CHANGE = update(notebooks).where(notebooks.c.id == bindparam("notebook"))
_POSITIONS = select(cells.c.position).where(cells.c.notebook_id == bindparam("notebook"))
_LAST = _POSITIONS.order_by(cells.c.position.desc()).limit(1)


def reordered(connection: Connection, notebook: AnyRow, **values: int) -> None:
    """Record that the order has changed, and set the notebook's other columns in `values`."""
    row = {"notebook": notebook.id, "order_revision": notebook.revision}
    connection.execute(_CHANGE, row | values)


def check_index(index: int, last: int) -> None:
    if not 0 <= index <= last:
        raise InvalidInput(f"Index {index} is outside the notebook. Give one from 0 to {last}.")


def ids_in_order(connection: Connection, notebook_id: str) -> list[str]:
    ids = select(cells.c.id).where(cells.c.notebook_id == notebook_id)
    return list(connection.scalars(ids.order_by(cells.c.position)))


def free_position(connection: Connection, notebook: AnyRow, index: int) -> int:
    """Give an unused position just before the cell that is now at `index`."""
    names = {"notebook": notebook.id}
    if index == notebook.cell_count:
        return int(connection.scalar(_LAST, names) or 0) + GAP
    pair = _POSITIONS.order_by(cells.c.position).offset(max(index - 1, 0)).limit(2)
    found: list[int] = list(connection.scalars(pair, names))
    if index == 0:
        return found[0] - GAP
    before, after = found
    if after - before < 2:
        later = update(cells).where(cells.c.notebook_id == notebook.id, cells.c.position >= after)
        connection.execute(later.values(position=cells.c.position + GAP))
        after += GAP
    return (before + after) // 2
