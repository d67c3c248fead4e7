"""The words of tasks, titles and cells, in each database's full-text index."""

import sqlalchemy as sa
from alembic import op

from runwright.store.words import indexed_terms

revision = "0017"
down_revision = "0016"

SQLITE = (
    """CREATE VIRTUAL TABLE search_fts USING fts5(
        terms, content=search_entries, content_rowid=id, tokenize=ascii, detail=column, columnsize=0
    )""",
    """CREATE TRIGGER search_fts_insert AFTER INSERT ON search_entries BEGIN
        INSERT INTO search_fts (rowid, terms) VALUES (new.id, new.terms);
    END""",
    """CREATE TRIGGER search_fts_delete AFTER DELETE ON search_entries BEGIN
        INSERT INTO search_fts (search_fts, rowid, terms) VALUES ('delete', old.id, old.terms);
    END""",
)
# Every search would have to read the list of pending entries that `fastupdate` keeps.
POSTGRES = (
    """CREATE INDEX search_fts ON search_entries
    USING gin (array_to_tsvector(string_to_array(terms, ' '))) WITH (fastupdate = off)""",
)
TEXTS = (
    "SELECT owner, id, NULL, NULL, task FROM runs WHERE parent_id IS NULL ORDER BY created_at",
    "SELECT owner, NULL, id, NULL, title FROM notebooks",
    "SELECT owner, NULL, notebook_id, id, content FROM notebook_cells",
)


def upgrade() -> None:
    entries = op.create_table(
        "search_entries",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("run_id", sa.Text),
        sa.Column("notebook_id", sa.Text),
        sa.Column("cell_id", sa.Text),
        sa.Column("terms", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_search_entries"),
        _cascade(["run_id"], ["runs.id"]),
        _cascade(["notebook_id"], ["notebooks.id"]),
        _cascade(["cell_id", "notebook_id"], ["notebook_cells.id", "notebook_cells.notebook_id"]),
    )
    for columns in (["run_id"], ["notebook_id", "cell_id"]):
        op.create_index(f"ix_search_entries_{'_'.join(columns)}", "search_entries", columns)
    connection = op.get_bind()
    for statement in SQLITE if connection.dialect.name == "sqlite" else POSTGRES:
        op.execute(statement)
    for query in TEXTS:
        for rows in connection.execute(
            sa.text(query).execution_options(yield_per=200)
        ).partitions():
            connection.execute(sa.insert(entries), [_entry(*row) for row in rows])


def _cascade(columns: list[str], targets: list[str]) -> sa.ForeignKeyConstraint:
    name = f"fk_search_entries_{columns[0]}"
    return sa.ForeignKeyConstraint(columns, targets, name=name, ondelete="CASCADE")


def _entry(
    owner: str, run_id: str | None, notebook_id: str | None, cell_id: str | None, text: str | bytes
) -> dict[str, str | None]:
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    terms = indexed_terms(f"{'runs' if run_id else 'notebooks'} {owner}", text)
    ids = {"run_id": run_id, "notebook_id": notebook_id, "cell_id": cell_id}
    return {"owner": owner, "terms": terms, **ids}
