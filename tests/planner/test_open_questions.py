"""A task's question is listed until it is answered or dismissed."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from runwright import NotFound
from runwright.testing import Answer, ModelServer
from tests.release.stored_home import HOMES

pytestmark = pytest.mark.anyio


async def test_a_question_is_open_until_it_is_answered_or_dismissed(make_app, database_url):
    async def asking():
        return [(run.task, run.error) for run in await app.runs.recent("ada", asking=True)]

    with ModelServer() as models:
        app = make_app(**models.settings, database_url=database_url)
        models.queue(*(Answer.call("ask_user", question=text) for text in ("Where?", "When?")))
        first = await app.planner.solve("ada", "Pick figs", can_ask=True)
        assert await asking() == [("Pick figs", "Where?")]
        second = await app.planner.solve("ada", "North", can_ask=True, continue_run_id=first.run_id)
    with pytest.raises(NotFound):
        await app.runs.dismiss_question("bob", second.run_id)
    assert await asking() == [("Pick figs → North", "When?")]
    for task in (first, second):
        await app.runs.dismiss_question("ada", task.run_id)
    found = await app.runs.recent("ada", words="figs")
    assert [run.question for run in found] == ["dismissed", "answered"]


async def test_the_questions_of_an_earlier_release_are_known(make_app, home):
    shutil.copytree(HOMES / "0.2.0", home)
    with contextlib.closing(sqlite3.connect(home / "runwright.db")) as old, old:
        (first,), (second,) = old.execute("SELECT id FROM runs WHERE parent_id IS NULL LIMIT 2")
        asked = "UPDATE runs SET kind = 'agent', error_code = 'needs_input', spec = ? WHERE id = ?"
        old.executemany(asked, [("{}", first), (json.dumps({"continues": [first]}), second)])
    app = make_app(serve_runs=False)
    states = [(await app.runs.detail(app.settings.user, id)).question for id in (first, second)]
    assert states == ["answered", "open"]
