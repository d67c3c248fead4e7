"""Searches runs and notebooks by words, with SQLite's FTS5 and Postgres's text search."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Select,
    bindparam,
    column,
    delete,
    false,
    func,
    insert,
    literal_column,
    select,
    table,
)

from runwright.errors import LimitExceeded
from runwright.store.tables.notebooks import notebooks
from runwright.store.tables.runs import NEWEST_FIRST, runs
from runwright.store.tables.search import entries
from runwright.store.words import indexed_terms, query_terms

MAX_QUERY_TERMS = 64
MOST_SORTED = 500
"""With more matches, Postgres finds the newest sooner by testing runs newest first."""

_FTS = table("search_fts", column("rowid"), column("terms"))
_ADD = insert(entries)
_DROP = delete(entries).where(
    entries.c.notebook_id == bindparam("notebook"), entries.c.cell_id == bindparam("cell")
)
_DROP_TITLE = delete(entries).where(
    entries.c.notebook_id == bindparam("notebook"), entries.c.cell_id.is_(None)
)
_FIRST_SINCE = (
    select(entries.c.id)
    .join(runs, runs.c.id == entries.c.run_id)
    .where(runs.c.owner == bindparam("user"), runs.c.parent_id.is_(None))
    .where(runs.c.created_at >= bindparam("since"))
    .order_by(runs.c.created_at)
    .limit(1)
)


def add_run(connection: Connection, user: str, run_id: str, task: str) -> None:
    terms = indexed_terms(f"runs {user}", task)
    connection.execute(_ADD, {"owner": user, "run_id": run_id, "terms": terms})


def add_texts(
    connection: Connection, user: str, notebook_id: str, texts: Mapping[str | None, str]
) -> None:
    """Indexes texts of a notebook. `texts` is keyed by cell id, with None for the title."""
    shared, scope = {"owner": user, "notebook_id": notebook_id}, f"notebooks {user}"
    rows = [shared | {"cell_id": id, "terms": indexed_terms(scope, texts[id])} for id in texts]
    if rows:
        connection.execute(_ADD, rows)


def replace_text(
    connection: Connection, user: str, notebook_id: str, cell_id: str | None, text: str
) -> None:
    names = {"notebook": notebook_id, "cell": cell_id}
    connection.execute(_DROP if cell_id else _DROP_TITLE, names)
    add_texts(connection, user, notebook_id, {cell_id: text})


def notebooks_with(connection: Connection, user: str, words: str) -> list[ColumnElement[bool]]:
    """Returns conditions for the notebooks that have every word, in any cell or the title."""
    conditions: list[ColumnElement[bool]] = []
    for term in _checked_terms(f"notebooks {user}", words):
        having = select(entries.c.notebook_id)
        if connection.dialect.name == "sqlite":
            having = having.where(entries.c.id.in_(select(_FTS.c.rowid).where(_fts_match([term]))))
        else:
            having = having.where(_vector_match([term]))
        conditions.append(notebooks.c.id.in_(having))
    return conditions or [false()]


def runs_with(
    connection: Connection, user: str, words: str, query: Select[Any], before: datetime | None
) -> Select[Any]:
    """Narrows a query of `runs` to those whose task has every word, newest first."""
    if not (terms := _checked_terms(f"runs {user}", words)):
        return query.where(false())
    if connection.dialect.name == "sqlite":
        # FTS5 gives its matches in this order, so a page reads no more of them than it shows.
        place = _FTS.c.rowid
        found = _FTS.join(entries, entries.c.id == place).join(runs, runs.c.id == entries.c.run_id)
        if last := before and connection.scalar(_FIRST_SINCE, {"user": user, "since": before}):
            query = query.where(place < last)
        return query.select_from(found).where(_fts_match(terms)).order_by(place.desc())
    # Postgres can only guess how common a prefix is, and a wrong guess reads every entry.
    matches = _vector_match(terms)
    every = select(entries.c.run_id).where(matches).cte().prefix_with("MATERIALIZED")
    few = connection.scalars(select(every).limit(MOST_SORTED + 1)).all()
    each = select(matches).where(entries.c.run_id == runs.c.id).scalar_subquery()
    query = query.where(runs.c.id.in_(few) if len(few) <= MOST_SORTED else each)
    query = query.where(runs.c.created_at < before) if before else query
    return query.order_by(*NEWEST_FIRST)


def _checked_terms(scope: str, words: str) -> list[str]:
    if len(terms := query_terms(scope, words)) > MAX_QUERY_TERMS:
        raise LimitExceeded(f"Search with at most {MAX_QUERY_TERMS} words.")
    return terms


def _fts_match(terms: Sequence[str]) -> ColumnElement[bool]:
    """Builds an FTS5 match. Quoting is safe, since terms have only letters, digits and marks."""
    return _FTS.c.terms.bool_op("MATCH")(" ".join(f'"{term}"*' for term in terms))


def _vector_match(terms: Sequence[str]) -> ColumnElement[bool]:
    vector = func.array_to_tsvector(func.string_to_array(entries.c.terms, literal_column("' '")))
    return vector.bool_op("@@")(func.tsquery(" & ".join(f"'{term}':*" for term in terms)))
