"""Search by words, through the services, on both databases."""

import json
import shutil

import pytest

from runwright import LimitExceeded
from runwright.notebooks.model import NewCell
from runwright.runs.records import NewRun
from runwright.store.search import MOST_SORTED
from tests.release.stored_home import HOMES

pytestmark = pytest.mark.anyio

FOUND_BY = {
    "Add up the invoices for Acme": ["acme invoices", "INVOICE acm", "acme, (invoices)*"],
    "Übersetze die Straße ins Französische": ["übersetze", "UBERSETZE strasse", "u\u0308bersetze"],
    "filler " * 60 + "zebra\ncrossing": ["zebra crossing"],
    "Переведи ОТЧЁТ, ΟΔΌΣ, IŞIK": ["отчет переведи", "οδος", "ışık"],
    "请把上个月的发票汇总。東京タワーへ": ["发票", "汇总 上个月", "总", "タワー", "ﾀﾜｰ"],
    "สรุปใบแจ้งหนี้ 보고서를 किताब שָׁלוֹם": ["แจ้งหนี้", "보고서", "किताब", "שלום"],
    'call total_sales(2026) \0 it\'s "NEAR" x' + "y" * 3000: [
        "sales 2026",
        "'near' \"it\" \0",
        "x" + "y" * 3000,
    ],
}
FIND_NOTHING = ["acme zebra", "voices", "票发", "बकित", "%", "*", '"', "acme OR zebra", "\ud800"]


@pytest.fixture
def app(make_app, database_url):
    return make_app(database_url=database_url, serve_runs=False)


async def tasks(app, words, user="ada", **options):
    return [run.task for run in await app.runs.recent(user, words=words, **options)]


async def titles(app, words):
    page = await app.notebooks.search("ada", words, in_cells=True)
    assert page.total == len(page.notebooks)
    return [notebook.title for notebook in page.notebooks]


async def test_words_are_found_in_any_order_case_and_script(app):
    ids = {}
    for number, text in enumerate(FOUND_BY):
        ids[text] = (await app.runs.submit("ada", NewRun("ask", text))).run_id
        await app.notebooks.create("ada", f"#{number}", cells=[NewCell(type="raw", content=text)])
    for number, (text, queries) in enumerate(FOUND_BY.items()):
        for query in queries:
            found = await app.runs.recent("ada", words=query)
            assert [run.run_id for run in found] == [ids[text]], query
            assert await titles(app, query[:500]) == [f"#{number}"], query
            assert await tasks(app, query, "bob") == []
    for query in FIND_NOTHING:
        assert await tasks(app, query) == await titles(app, query) == [], query
    with pytest.raises(LimitExceeded, match="64 words"):
        await tasks(app, " ".join(map(str, range(65))))


async def test_the_index_follows_every_change(app):
    books, cell = app.notebooks, NewCell(id="one", type="code", content="plums = 1")
    ids = ("ada", (await books.create("ada", "Harvest", cells=[cell])).id)
    await books.add_cell(*ids, NewCell(type="markdown", content="And pears"))
    assert await titles(app, "pears harvest plums") == ["Harvest"]
    await books.update_cell(*ids, "one", "figs = 1")
    await books.rename(*ids, "Orchard")
    assert await titles(app, "plums") == await titles(app, "harvest") == []
    assert await titles(app, "orchard figs") == ["Orchard"]
    assert await titles(app, "cell1.ts") == ["Orchard"]
    await books.update_cell(*ids, "one", "figs = 1", filename="baskets.ts")
    assert (await titles(app, "cell1"), await titles(app, "baskets figs")) == ([], ["Orchard"])
    await books.delete_cell(*ids, "one")
    assert await titles(app, "figs") == []
    await books.restore(*ids, (await books.history(*ids))[0].id)
    assert await titles(app, "figs") == ["Orchard"]
    await books.delete(*ids)
    await app.runs.cancel("ada", (await app.runs.submit("ada", NewRun("ask", "figs"))).run_id)
    await app.runs.prune("ada", 0)
    # SQLite gives the ids of deleted entries out again.
    await app.runs.submit("ada", NewRun("ask", "dates"))
    await books.create("ada", "Dates")
    assert await tasks(app, "figs") == await titles(app, "orchard") == []


@pytest.mark.parametrize("most_sorted", [MOST_SORTED, 2])
async def test_matches_are_paged_newest_first(app, monkeypatch, most_sorted):
    monkeypatch.setattr("runwright.store.search.MOST_SORTED", most_sorted)
    for number in range(9):
        run = await app.runs.submit(
            "ada", NewRun("ask", f"{'odd' if number % 2 else 'even'} {number}")
        )
        if number == 2:
            await app.runs.cancel("ada", run.run_id)
    first = await app.runs.recent("ada", words="even", limit=2)
    assert [run.task for run in first] == ["even 8", "even 6"]
    assert await tasks(app, "even", before=first[-1].created_at) == ["even 4", "even 2", "even 0"]
    assert await tasks(app, "even", status="canceled") == ["even 2"]


async def test_a_task_with_more_words_than_an_index_takes_is_stored(app):
    await app.runs.submit("ada", NewRun("ask", " ".join(f"w{n}" for n in range(130_000))))
    assert len(await tasks(app, "w9999 w0")) == 1


async def test_what_an_earlier_release_stored_is_found_by_words(make_app, home):
    shutil.copytree(HOMES / "0.1.0", home)
    ids, app = json.loads((home / "ids.json").read_text()), make_app(serve_runs=False)
    user = app.settings.user
    found = await app.notebooks.search(user, "notes 日本 cafe", in_cells=True)
    assert [notebook.id for notebook in found.notebooks] == [ids["notebook"]]
    name = next(
        filter(None, (c.filename for c in await app.notebooks.cells(user, ids["notebook"])))
    )
    found = await app.notebooks.search(user, name, in_cells=True)
    assert ids["notebook"] in [notebook.id for notebook in found.notebooks]
    task = (await app.runs.detail(user, ids["run"])).task
    assert ids["run"] in [run.run_id for run in await app.runs.recent(user, words=task.upper())]
