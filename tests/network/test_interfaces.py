"""What the operator and the models are told, and a planner task that uses it."""

import json

import pytest

from runwright.testing import ModelServer
from tests.network.support import CORE
from tests.planner.support import code, finish
from tests.support.server import run_cli, serve

pytestmark = pytest.mark.anyio


def test_doctor_names_a_missing_variable(home):
    ran = run_cli(home, "doctor", "--json", secret=["API_KEY@a.test", "UNSET_KEY@b.test"])
    checks = {each["name"]: each for each in json.loads(ran.stdout)["checks"]}
    assert checks["network"]["detail"].startswith("a.test, b.test, with fetch")
    assert checks["secret API_KEY@a.test"]["status"] == "unchecked"
    assert "no such variable" in checks["secret UNSET_KEY@b.test"]["detail"]
    assert ran.returncode == 1 and CORE not in ran.stdout


async def test_the_client_and_the_planner_are_told_their_own_grants(home, api):
    program = (
        "import os\nfrom sandbox_py import fetch\n"
        f"return (await fetch('{api.url}/echo', params={{'key': os.environ['API_KEY']}})).json()"
    )
    secrets = [f"API_KEY@{api.host}", "OTHER_KEY@b.test for bo"]
    with ModelServer() as models:
        models.queue(code(program), finish("Done"))
        done = run_cli(home, "do", "Get the rates", secret=secrets, **models.settings)
    assert f"{api.host}.GET: ok" in done.stderr
    async with serve(home, secret=secrets) as session:
        told = session.client.instructions
    first, second = (json.dumps(each.body) for each in models.requests)
    for text in (told, first):
        assert "API_KEY" in text and api.host in text and "b.test" not in text
    assert "/echo?key=RUNWRIGHT_SECRET_API_KEY" in second and CORE not in second
