import openai
import pytest

from runwright import InvalidInput, Unavailable
from runwright.models.picker import Needs
from runwright.runs.request import RunRequest
from runwright.testing import Answer, ModelServer, listed_model
from tests.models.strict import LISTS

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


@pytest.mark.parametrize(
    "answer",
    [
        Answer(status=404),
        Answer.error(401, "x-api-key header is required"),
        Answer.error(500),
        Answer(body="<html>"),
        Answer(body={"data": None}),
        Answer(body={"data": []}),
    ],
)
async def test_a_named_model_works_whatever_the_list_answers(make_app, answer):
    with ModelServer() as server:
        server.list_answer = answer
        app = make_app(**server.settings, retry_delay=0)
        created = await app.runs.create("ada", RunRequest(task="t", models=["acme/small"]))
        assert (await app.runs.wait_or_cancel("ada", created.run_id)).status == "completed"
        with pytest.raises(Unavailable, match="name the models"):
            await picked(app)
        prices = {"mine": {"prompt": 1, "completion": 2}}
        priced = make_app(**server.settings, retry_delay=0, model_prices=prices)
        assert await picked(priced) == ["mine"]
        assert await picked(make_app(**server.settings, retry_delay=0, default_model="x")) == ["x"]


@pytest.mark.parametrize("listed", LISTS)
async def test_variants_are_never_picked_and_those_that_chat_can_be_named(make_app, listed):
    with ModelServer(models=LISTS[listed]) as server:
        app = make_app(**server.settings)
        picks = await picked(app, 1000, band="any")
        assert not [id for id in picks if id.endswith((":batch", ":free"))]
        ids, get = [model["id"] for model in server.models], app.models.catalogue.get
        free, batch = (next(id for id in ids if id.endswith(end)) for end in (":free", ":batch"))
        assert (await get(free)).id == free
        with pytest.raises(InvalidInput, match=f"Batch API. Use {batch.removesuffix(':batch')}"):
            await get(batch)
        for name in (f"{picks[0]}:{variant}" for variant in ("nitro", "floor", "exacto")):
            created = await app.runs.create("ada", RunRequest(task="t", models=[name]))
            result = await app.runs.wait_or_cancel("ada", created.run_id)
            assert result.merged_output == f"Answer from {name}" and result.cost.billed > 0
        with pytest.raises(InvalidInput, match="Did you mean"):
            await get(f"{picks[0]}:nitr")


async def test_the_default_model_comes_first_unless_another_band_is_asked_for(make_app):
    with ModelServer() as server:
        app = make_app(**server.settings, default_model="cora/medium")
        assert [pick.model for pick in await app.models.pick(Needs("t"), spares=2)] == [
            "cora/medium"
        ]
        assert await picked(app, 2) == ["cora/medium", "acme/large"]
        assert await picked(app, band="low") == ["acme/small"]
        with pytest.raises(Unavailable, match=r"RUNWRIGHT_DEFAULT_MODEL.*Did you mean cora/medium"):
            await picked(make_app(**server.settings, default_model="cora/mediun"))


async def test_lists_without_prices_give_their_chat_models_and_take_any_name(make_app):
    models = [
        {"id": "all-minilm"},
        {"id": "a-vectors", "mode": "embedding"},
        {"id": "litellm", "mode": "chat", "max_input_tokens": 9000},
        {"id": "vllm", "max_model_len": 7000},
    ]
    with ModelServer(models=models) as server:
        app = make_app(**server.settings)
        assert await picked(app, 5) == ["litellm", "vllm"]
        sizes = [
            await app.models.catalogue.context_tokens(id) for id in ("litellm", "vllm", "alias")
        ]
        assert sizes == [9000, 7000, 8192]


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
        server.queue(Answer("Some text", [("finish", {"summary": "done"})]))
        with client.chat.completions.stream(**question) as stream:
            message = stream.get_final_completion().choices[0].message
        assert message.content == "Some text"
        assert message.tool_calls[0].function.arguments == '{"summary": "done"}'
