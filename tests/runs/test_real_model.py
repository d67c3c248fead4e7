"""All five modes against a real model. Its answers are poor: the point is the real protocol."""

import pytest

from tests.support.real_model import MODEL, real_model

pytestmark = [pytest.mark.anyio, pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def provider():
    with real_model() as settings:
        yield settings


@pytest.fixture
def app(make_app, provider):
    return make_app(**provider)


@pytest.mark.parametrize("mode", ["single", "collective", "cascade", "plan", "swarm"])
async def test_a_mode_completes(ask, mode):
    run = await ask("What is the capital of France?", mode=mode, max_tokens=60)
    print(run.summary, run.merged_output, sep="\n")
    assert run.status == "completed", run.error
    assert run.merged_output.strip()
    assert {node.model for node in run.nodes} == {MODEL}
    assert run.cost.completion_tokens > 0
    assert run.cost.usd_estimate == 0


async def test_the_output_limit_holds_and_a_cut_is_marked(ask):
    run = await ask("Write a long story about a lighthouse keeper.", max_tokens=16)
    assert (run.cost.completion_tokens, run.data["cut_off"]) == (16, True)
