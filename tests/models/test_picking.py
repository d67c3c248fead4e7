import openai
import pytest

from runwright.errors import InvalidInput, Unavailable
from runwright.models.picker import Needs
from runwright.runs.request import RunRequest
from runwright.testing import Answer, ModelServer, listed_model
from runwright.testing.model_server import _Handler

pytestmark = pytest.mark.anyio


async def picked(app, count=1, task="Say hello", **needs):
    return [pick.model for pick in await app.models.pick(Needs(task, **needs), count)]


async def test_the_band_and_the_makers_decide(make_app):
    with ModelServer(page_size=4) as server:
        app = make_app(**server.settings)
        assert await picked(app, 5) == [
            "acme/large",
            "bolt/large",
            "cora/medium",
            "dune/small",
            "acme/small",
        ]
        assert await picked(app, 5, band="low") == ["acme/small", "dune/small"]
        assert await picked(app, 5, band="high") == ["echo/frontier", "acme/large", "bolt/large"]


async def test_context_tools_expiry_and_the_kind_of_task_count(make_app):
    coder = listed_model("c/coder", rating=50)
    coder["benchmarks"]["artificial_analysis"] |= {"coding_index": 99, "agentic_index": None}
    models = [
        listed_model("x/expired", rating=100) | {"expiration_date": "2020-01-01"},
        listed_model("x/router", -1, -1, rating=100),
        {"id": None},
        listed_model("a/short", rating=90, context=100, tools=False),
        listed_model("b/long", rating=60, context=None),
        coder,
    ]
    with ModelServer(models=models) as server:
        app = make_app(**server.settings)
        assert await picked(app) == ["a/short"]
        assert await picked(app, task="word " * 100) == await picked(app, tools=True) == ["b/long"]
        assert await picked(app, context="TypeScript,nextjs") == ["c/coder"]
        with pytest.raises(Unavailable, match="price band 'high'"):
            await picked(app, band="high")


async def test_an_unknown_price_is_refused_until_it_is_stated(make_app):
    with ModelServer(models=[{"id": "local"}, listed_model("x/router", -1, -1)]) as server:
        catalogue = make_app(**server.settings).models.catalogue
        assert (await catalogue.get("local")).price.completion == 0
        with pytest.raises(InvalidInput, match="RUNWRIGHT_MODEL_PRICES"):
            await catalogue.get("x/router")
        prices = {"x/router": {"prompt": 1, "completion": 2}}
        catalogue = make_app(**server.settings, model_prices=prices).models.catalogue
        assert (await catalogue.get("openrouter/x/router")).price.completion == 2


async def test_the_catalogue_is_cached_on_disk(make_app):
    with ModelServer() as server:
        await picked(make_app(**server.settings))
        server.models.append(listed_model("new/best", rating=99))
        assert await picked(make_app(**server.settings)) == ["acme/large"]
        assert await picked(make_app(**server.settings, catalogue_max_age=0)) == ["new/best"]
    offline = make_app(**server.settings, catalogue_max_age=0, retry_delay=0)
    assert await picked(offline) == ["new/best"]
    with pytest.raises(Unavailable, match="OPENROUTER_BASE_URL"):
        await picked(make_app(openrouter_base_url=f"{server.url}/uncached", retry_delay=0))


async def test_a_server_with_no_list_serves_the_models_that_are_named(make_app, monkeypatch):
    monkeypatch.setattr(_Handler, "do_GET", lambda self: self._send(Answer(status=404), ""))
    with ModelServer() as server:
        app = make_app(**server.settings)
        created = await app.runs.create("ada", RunRequest(task="t", models=["acme/small"]))
        assert (await app.runs.see_through("ada", created.run_id)).status == "completed"
        with pytest.raises(Unavailable, match="name the models"):
            await picked(app)
        prices = {"mine": {"prompt": 1, "completion": 2}}
        assert await picked(make_app(**server.settings, model_prices=prices)) == ["mine"]


async def test_paging_ends_when_a_server_repeats_itself(make_app):
    with ModelServer(page_size=2) as server:
        first = server._page(0)
        server._page = lambda offset: first
        assert len(await make_app(**server.settings).models.catalogue.all()) == 2


def test_the_official_client_understands_the_scripted_server():
    with (
        ModelServer() as server,
        openai.OpenAI(base_url=server.url, api_key=server.api_key, max_retries=0) as client,
    ):
        server.queue(Answer.call("finish", summary="done"), Answer.error(429))
        question = {"model": "acme/small", "messages": [{"role": "user", "content": "hi"}]}
        reply = client.chat.completions.create(**question)
        assert reply.choices[0].message.tool_calls[0].function.arguments == '{"summary": "done"}'
        assert reply.usage.cost == server.bill > 0
        with pytest.raises(openai.RateLimitError):
            client.chat.completions.create(**question)
