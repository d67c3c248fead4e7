"""The button that upgrades a job's packages. The registry is on loopback."""

import re

import pytest

from tests.approvals.support import Shop, answer, waiting
from tests.sandbox.test_packages import registry  # noqa: F401
from tests.saved.support import save
from tests.web.test_access import start  # noqa: F401
from tests.web.test_job_pages import POST

pytestmark = pytest.mark.anyio


async def test_an_upgrade_keeps_only_the_rules_that_were_shown(registry, start, make_app, home):  # noqa: F811
    Shop(home)
    registry.add_wheel("rate", {"rate.py": ""}, "1")
    app, web = make_app(), await start()
    await save(app, "job", f'# /// script\n# dependencies = ["rate"]\n# ///{POST}')
    ada, pages = await web.bearer("ada"), []
    for channel in ("#shown", "#unseen"):
        run_id = await app.saved.start("ada", "job", {"channel": channel})
        await answer(app, *await waiting(app), fixed=["channel"])
        await app.runs.wait("ada", run_id)
        pages.append((await web.client.get("/saved/job/rights", headers=ada)).text)
    registry.add_wheel("rate", {"rate.py": ""}, "2")
    form = {"keep_rules": re.search(r'name="keep_rules" value="(.*?)"', pages[0])[1]}
    assert (await web.client.post("/saved/job/upgrade", data=form, headers=ada)).status_code == 303
    kept = [(each.within, each.fixed) for each in await app.approvals.rules("ada")]
    assert kept == [("job@2", {"channel": "#shown"})]
