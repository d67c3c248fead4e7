import pytest

from runwright import InvalidInput, NotFound, Unavailable
from tests.tools.support import puppet

pytestmark = pytest.mark.anyio


def described(**tools):
    return puppet(tools=[{"name": name, "description": text} for name, text in tools.items()])


SERVERS = {
    "GitHub": described(
        createIssue="Opens a ticket in a repository.",
        list_issues="Lists the issues. To create an issue, use createIssue. " + "More. " * 100,
    ),
    "home": described(
        get_forecast="Rain and temperature for a city.", 翻訳="文章を英語に翻訳します"
    ),
}


async def found(box, query, **options):
    return [tool.name for tool in (await box.search(query, **options)).tools]


async def test_keywords(toolbox):
    box = toolbox(SERVERS)
    assert await found(box, "opening issues") == ["createIssue", "list_issues"]
    assert await found(box, "opening issues", limit=1) == ["createIssue"]
    assert await found(box, "opening issues", server="home") == []
    assert (await found(box, "CREATEISSUE"))[0] == "createIssue"
    assert set(await found(box, "github")) == {"createIssue", "list_issues"}
    assert await found(box, "英語") == ["翻訳"]
    assert await found(box, "the ?!") == await found(box, "umbrella weather") == []


async def test_a_server_is_found_by_what_it_says_of_itself(toolbox):
    info = {"title": "Acme", "description": "Payroll for small firms."}
    hr = puppet(tools=["list_people"], info=info) | {"allowTools": ["list_*"]}
    box = toolbox({"hr": hr, **SERVERS})
    assert await found(box, "payroll") == await found(box, "acme") == ["list_people"]
    assert (await box.call("hr", "server_description", {}))["outcome"] == "refused"


async def test_no_query_lists_the_servers(toolbox):
    box = toolbox(SERVERS)
    overview = await box.search(" ")
    assert [(status.name, status.tools) for status in overview.servers] == [
        ("GitHub", 2),
        ("home", 2),
    ]
    assert await found(box, None, server="home") == ["get_forecast", "翻訳"]


async def test_details(toolbox):
    box = toolbox(SERVERS)
    names, summary, full = [
        (await box.search("list_issues", detail=detail)).tools[0]
        for detail in ("names", "summary", "full")
    ]
    assert (names.signature, names.description) == ("GitHub.list_issues", "")
    assert len(summary.description) <= 240 and summary.input_schema is None
    assert len(full.description) > 600 and full.input_schema == {"type": "object"}


async def test_bad_searches_are_refused(toolbox):
    box = toolbox(SERVERS)
    with pytest.raises(NotFound, match="Did you mean 'home'"):
        await box.search("rain", server="hom")
    for options in ({"query": "x" * 10_001}, {"limit": 0}, {"detail": "all"}):
        with pytest.raises(InvalidInput):
            await box.search(**options)


async def test_hybrid_finds_by_meaning_and_keeps_its_vectors(toolbox, home):
    pytest.importorskip("onnxruntime")
    box = toolbox(SERVERS, tool_search="hybrid")
    assert (await found(box, "will I need an umbrella? weather"))[0] == "get_forecast"
    assert (await found(box, "report a bug \ud800"))[0] in ("createIssue", "list_issues")

    stored = {path: path.stat().st_ino for path in (home / "tool-vectors").iterdir()}
    again = toolbox(tool_search="auto", embedding_wait=600)
    assert (await found(again, "umbrella weather"))[0] == "get_forecast"
    assert len(stored) == 2 and stored == {path: path.stat().st_ino for path in stored}


async def test_without_its_model_auto_uses_keywords_and_hybrid_says_why(toolbox, tmp_path, caplog):
    pytest.importorskip("onnxruntime")
    auto = toolbox(SERVERS, tool_search="auto", embedding_model=str(tmp_path))
    assert await found(auto, "rain") == ["get_forecast"]
    assert "keyword alone" in caplog.text
    with pytest.raises(Unavailable, match=r"it has no tokenizer\.json"):
        await toolbox(tool_search="hybrid", embedding_model=str(tmp_path)).search("rain")
