"""Rules by pattern, and the rules of saved tools' versions."""

import asyncio
import contextlib
import posixpath
import re
import unicodedata
from email.utils import getaddresses
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runwright import InvalidInput
from runwright.gate.approvals.patterns import matches
from tests.approvals.support import answer, call, start_plan, waiting
from tests.saved.support import ANNOUNCE, data, save
from tests.support.api import Api

pytestmark = pytest.mark.anyio

ODD = [
    *("7", "a", "é", "-", " ", ".", "..", "/", "//", "\\", "?", "#", ";", "&", "@", ":", "~", "*"),
    *("%", "%2e", "%2E", "%2f", "%5c", "%252e", "%20", "%00", "%c0%ae", "%C3%A9", "%EF%BC%8F"),
    *("\uff0f", "\uff0e", "\u2025", "\t", "\n", "\x00", ",", "<", ">", '"', "/labels", "/../"),
]
odd_texts = st.lists(st.sampled_from(ODD[:5]) | st.sampled_from(ODD), max_size=4).map("".join)


def as_a_lax_server_reads(path):
    """Decodes twice, folds look-alikes, and then resolves the path as Windows or Tomcat would."""
    text = unicodedata.normalize("NFKC", unquote(unquote(path))).replace("\\", "/")
    parts = (re.split("[;\x00]", part)[0].strip() for part in text.split("/"))
    return posixpath.normpath("/".join(parts))


@pytest.mark.parametrize(
    ("pattern", "fitting", "others"),
    [
        ("/out/*.csv", ["/out/Q1 Ärger.v2.csv"], ["/out/a/b.csv", "/out/.csv", "/out/a.csv\n"]),
        ("/out/**", ["/out/a", "/out/a/b.txt"], ["/out", "/out/", "/out/a/../../b", "/out/.ssh/x"]),
        ("*/notes", ["a/notes"], ["/notes", "~/notes", "../notes", "C:/notes"]),
        ("/a/.*", ["/a/.env"], ["/a/..", "/a/."]),
        ("#team-*", ["#team-a"], ["#team-a,#all", "#Team-a"]),
        ("*@a.test", ["x.y+z@a.test"], ["x@b.test,y@a.test", "x y@a.test", "x@a.test.b.test"]),
        ("http://a.test/*?n=*", ["http://a.test/a%20b?n=1"], ["http://a.test/a?n=1&m=2"]),
        ("/a/[1]?", ["/a/[1]?"], ["/a/1x"]),
        ("*a*a*a*a*a*b", ["aaaaab"], ["a" * 500_000]),
    ],
)
def test_a_star_stands_for_a_part_of_one_plain_name(pattern, fitting, others):
    assert [text for text in fitting + others if matches(pattern, text)] == fitting


@given(odd_texts, odd_texts)
@settings(max_examples=300, deadline=None)
def test_no_path_or_address_that_matches_leads_elsewhere(one, other):
    if matches("/out/*/a", path := f"/out/{one}/a"):
        assert re.fullmatch("/out/[^/]+/a", as_a_lax_server_reads(path))
    if matches("/out/**", path := f"/out/{one}/{other}"):
        assert as_a_lax_server_reads(path).startswith("/out/")
    if matches("*@a.test", address := f"{one}{other}@a.test"):
        assert [each.partition("@")[2] for _, each in getaddresses([address])] == ["a.test"]


SEND_ALL = """
import http.client, os, urllib.parse
from sandbox_py import fetch

def through_proxy(url):
    proxy = urllib.parse.urlsplit(os.environ["HTTP_PROXY"])
    connection = http.client.HTTPConnection(proxy.hostname, proxy.port)
    connection.request("POST", url, url.encode(), HEADERS)
    connection.getresponse().read()

HEADERS = {}
for url in URLS:
    for send in (lambda: fetch(url, method="POST"), lambda: asyncio.to_thread(through_proxy, url)):
        try:
            await send()
        except Exception:
            pass
"""


@pytest.fixture
def drawn():
    """Pairs of odd texts. One execution sends them all, since one for each would be slow."""
    pairs = []

    @given(odd_texts, st.just("") | odd_texts)
    @settings(max_examples=120, deadline=None, database=None)
    def draw(one, other):
        pairs.append((one, other))

    draw()
    return pairs


async def test_only_requests_that_fit_the_pattern_reach_a_server(make_app, drawn):
    with Api() as api, Api() as other:
        app = make_app(confirm="writes", allow_host=[api.host, other.host])
        issues = f"{api.url}/issues"
        post = "from sandbox_py import fetch\nawait fetch({!r}, method='POST', headers={})"
        first = start_plan(app, post.format(f"{issues}/1/labels", {}))
        (asked,) = await waiting(app)
        await answer(app, asked, match={"url": f"{issues}/*/labels"})
        await first

        async def deny_all():
            while True:
                for each in await app.approvals.named(
                    "ada", await app.approvals.pending_ids("ada")
                ):
                    await answer(app, each, approve=False)
                await asyncio.sleep(0.002)

        urls = [f"{issues}/{one}/labels{end}" for one, end in drawn]
        urls += [f"{issues}/{odd}/labels" for odd in ODD]
        urls += [f"{other.url}/issues/1/labels", f"{api.url}@{other.host}/issues/1/labels"]
        urls += [f"{other.url}/{issues}/1/labels", f"{issues}/1/labels?_method=DELETE"]
        denying = asyncio.create_task(deny_all())
        assert (await start_plan(app, f"URLS = {urls!r}\n{SEND_ALL}")).success
        await start_plan(app, post.format(f"{issues}/2/labels", {"X-HTTP-Method-Override": "PUT"}))
        denying.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await denying

    targets = [each.target for each in api.seen]
    assert not other.seen and "/issues/2/labels" not in targets
    assert targets.count("/issues/7/labels") >= 2 and "/issues/%C3%A9/labels" in targets
    for target in targets:
        assert re.fullmatch("/issues/[^/?#]+/labels", as_a_lax_server_reads(target)), target


async def test_a_pattern_must_fit_its_call_and_frees_those_that_fit(app, shop):
    channels = ["#team-a", "#team-b", "#all"]
    calls = [call(app, channel=each, text=each, n=1, to=[each, "#team-c"]) for each in channels]
    asked = {each.arguments["text"]: each for each in await waiting(app, 3)}
    for match, cause in [
        ({"channel": "#x*"}, "'#team-a' doesn't match '#x\\*'"),
        ({"to": "#team-a"}, "'#team-c' doesn't match"),
        ({"chanel": "*"}, "no argument 'chanel'"),
        ({"n": "*"}, "is no text"),
        ({"channel": "/a/**/b"}, "only at its end"),
        ({"channel": "https://a.test*/b"}, "scheme and host"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await answer(app, asked["#team-a"], match=match)
    done = await answer(app, asked["#team-a"], match={"channel": "#team-*", "to": "#team-*"})
    assert len(done.answered) == 2
    await answer(app, asked["#all"], approve=False)
    await asyncio.gather(*calls)
    assert sorted(shop.posts) == channels[:2]


async def test_rules_follow_a_tools_versions_and_go_with_it(make_app, shop, database_url):
    app = make_app(confirm="writes", database_url=database_url)

    async def places(**which):
        return [rule.within for rule in await app.approvals.rules("ada", **which)]

    async def allowing(work):
        task = asyncio.create_task(work)
        await answer(app, *await waiting(app), match={"text": "hi *"})
        return await task

    await save(app, "announce", ANNOUNCE)
    await allowing(data(app, "announce"))
    await save(app, "announce", ANNOUNCE)
    await data(app, "announce")
    assert await places() == ["announce@1"]

    await save(app, "announce", ANNOUNCE + "# changed")
    assert (await places(), await places(earlier=True)) == ([], ["announce@1"])
    await allowing(data(app, "announce"))
    await save(app, "announce", ANNOUNCE)
    await data(app, "announce")
    assert (await places(), await places(earlier=True)) == (["announce@3"], ["announce@2"])

    await app.saved.delete("ada", "announce")
    assert await places() == await places(earlier=True) == []
