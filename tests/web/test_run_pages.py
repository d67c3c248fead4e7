"""Runs, spending and tools on `serve --http`, and what untrusted text can do on any page."""

import json
import re
import threading
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

from runwright.runs.request import RunRequest
from runwright.testing import Answer, ModelServer
from tests.support.server import eventually, run_cli, serve_http
from tests.tools.support import puppet, write_config
from tests.web.support import (
    admit,
    assert_usable,
    in_both_browsers,
    new_notebook,
    sign_in,
    start_run,
)

pytestmark = pytest.mark.anyio

SCRIPT = "window.ran=1"
ATTACK = (
    f"\"'></textarea></title></pre><script>{SCRIPT}</script><img src=/bait onerror={SCRIPT}>"
    f"<svg onload={SCRIPT}></svg>[a](javascript:{SCRIPT}) ![b](/bait)"
)
MARKUP = (
    f"{ATTACK}<a href='javascript:{SCRIPT}'>c</a><iframe srcdoc='<script>top.ran=1</script>'>"
    "</iframe><form action=/bait><button data-do=runAll></form><style>@import '/bait'</style>"
    "<p id=cells class=cell style='background:url(/bait)'>kept</p><base href=/bait>"
)
DRAWING = (
    f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="{SCRIPT}">'
    f"<script>{SCRIPT}</script></svg>"
)
ACTIVE = "script, iframe, base, style, [style], [onerror], [onload], [href^='javascript' i]"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("web") / "home"


@pytest.fixture(scope="module")
def models():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def server(home, models):
    tools = [
        {"name": "echo", "description": "Says it back"},
        {"name": "odd", "description": ATTACK},
    ]
    write_config(home, shop=puppet(tools=tools), broken={"command": f"<script>{SCRIPT}</script>"})
    with serve_http(home, env=models.env, retry_delay=0, confirm="off") as running:
        yield running


def graph_of(*subtasks):
    listed = [{"id": id, "task": task, "depends_on": after} for id, task, after in subtasks]
    return json.dumps({"subtasks": listed})


def evaluate(home, models, user, case):
    suite = home / f"{user}.jsonl"
    cases = [case, {"id": "easy", "task": "Say anything", "check": "assert answer"}]
    suite.write_text("\n".join(map(json.dumps, cases)))
    done = run_cli(
        home, "eval", suite, "--model", "acme/small", "--json", env=models.env, user=user
    )
    return json.loads(done.stdout)["run_id"]


async def test_a_swarm_is_watched_to_its_end(tab, server, models):
    await admit(tab, server, "ada")
    gate = threading.Event()
    models.queue(graph_of(("a", "North", []), ("b", "South", []), ("c", "Compare", ["a", "b"])))
    models.queue(*[Answer("A part", gate=gate)] * 3, "The **merged** answer")
    await start_run(tab, server, "Survey the island", "swarm")
    states = tab.locator(".node .state")
    await expect(states).to_have_text(["completed", "running", "running", "queued", "queued"])
    await expect(tab.locator("#billed")).to_contain_text("unconfirmed")
    await expect(tab.locator(".graph path")).to_have_count(5)
    await tab.locator(".node").first.click()
    gate.set()
    await expect(tab.locator("#status")).to_have_text("completed")
    await expect(states).to_have_text(["completed"] * 5)
    await expect(tab.locator("#answer strong")).to_have_text("merged")
    await expect(tab.locator(".members .prose")).to_have_text(["A part"] * 3)
    await expect(tab.locator("#node-split")).to_have_attribute("open", "")
    await expect(tab.locator(".events")).to_contain_text("Merge completed")
    await tab.goto(server.url)
    await expect(tab.get_by_role("row", name="acme/large")).to_contain_text("5")
    await expect(tab.locator(".chart rect")).to_have_count(1)


async def test_an_answer_is_shown_as_it_is_written(tab, server, models):
    await admit(tab, server, "di")
    models.queue(Answer("The tide is ", rest="out.", gate=(gate := threading.Event())))
    await start_run(tab, server, "Look at the sea", "single")
    await expect(tab.locator(".prose", has_text="The tide").first).to_have_text("The tide is")
    await expect(tab.locator("#status")).to_have_text("running")
    gate.set()
    await expect(tab.locator("#answer")).to_contain_text("The tide is out.")


async def test_a_run_that_no_process_serves_shows_the_command(tab, server, models, make_app):
    await admit(tab, server, "eve")
    provider = {"openrouter_base_url": models.url.replace("127.0.0.1", "localhost")}
    elsewhere = make_app(**models.settings | provider, serve_runs=False)
    run_id = (await elsewhere.runs.create("eve", RunRequest(task="Read"))).run_id
    await tab.goto(f"{server.url}/runs/{run_id}")
    await expect(tab.locator("#waiting")).to_contain_text("runwright worker")
    await expect(tab.locator("#waiting")).to_contain_text("--openrouter-base-url http://localhost")


async def test_a_refused_form_keeps_its_text_and_a_run_can_be_cancelled(tab, server, models):
    await sign_in(tab, server, "bob", "/runs/new")
    await tab.get_by_role("textbox", name="Task").fill("\nThink\nhard")
    await tab.get_by_label("Models, with commas").fill("no/such")
    await tab.get_by_role("button", name="Start the run").click()
    await expect(tab.get_by_role("alert")).to_contain_text("no/such")
    await expect(tab.get_by_role("textbox", name="Task")).to_have_value("\nThink\nhard")
    models.queue(Answer.hang())
    await tab.get_by_label("Models, with commas").fill("acme/small")
    await tab.get_by_label("Ceiling in USD").fill("0.25")
    await tab.get_by_role("button", name="Start the run").click()
    await expect(tab.locator("#billed")).to_contain_text("unconfirmed")
    await expect(tab.get_by_text("of $0.25")).to_be_visible()

    async def is_asked():
        return models.requests and "Think\nhard" in models.requests[-1].text

    await eventually(is_asked)
    await tab.get_by_role("button", name="Cancel the run").click()
    await expect(tab.locator("#status")).to_have_text("canceled")


async def test_a_run_outlasts_a_lost_sign_in_and_a_lost_answer_and_starts_once(tab, server):
    token = await sign_in(tab, server, "dan", "/runs/new?from=link")
    task, start = tab.get_by_role("textbox", name="Task"), tab.get_by_text("Start the run")
    await task.fill("Pay once")
    await tab.get_by_label("Ceiling in USD").fill("0.25")
    await tab.context.clear_cookies()
    await start.click()
    await tab.get_by_label("Token").fill(token)
    await tab.keyboard.press("Enter")
    await expect(task).to_have_value("Pay once")
    assert tab.url.endswith("/runs/new?from=link")

    async def lose_the_answer(route):
        await route.fetch(headers=route.request.headers | {"sec-fetch-site": "same-origin"})
        await expect(start).to_have_attribute("aria-busy", "true")
        await route.abort()

    await tab.route("**/runs", lose_the_answer, times=1)
    await start.click()
    await expect(tab.get_by_role("alert")).to_contain_text("can't be reached")
    await start.dblclick()
    await expect(tab.get_by_text("of $0.25")).to_be_visible()
    await tab.get_by_role("link", name="Runs").click()
    await expect(tab.locator(".rows strong")).to_have_text(["Pay once"])
    await tab.get_by_role("link", name="New run").click()
    await expect(task).to_be_empty()


async def test_a_planner_run_shows_its_steps_calls_and_notebook(tab, server, models):
    await admit(tab, server, "cy")
    code = "from sandbox_py.servers import shop\nreturn await shop.echo(word='plums')"
    models.queue(Answer.call("run_code", code=code, label="Ask the shop"))
    models.queue(Answer.call("finish", summary="They have plums."))
    await start_run(tab, server, "What does the shop have?", "agent")
    await expect(tab.locator("#answer")).to_contain_text("They have plums.")
    await expect(tab.locator(".steps > li")).to_have_count(2)
    await tab.locator(".call summary", has_text="shop.echo").click()
    await expect(tab.locator(".call")).to_contain_text('"word": "plums"')
    await tab.get_by_role("link", name="Open its notebook").click()
    await expect(tab.locator("#cells")).to_contain_text("shop.echo")

    await tab.get_by_role("link", name="Tools").click()
    await expect(tab.locator("#servers .state")).to_have_text(["ready", "failed"])
    await expect(tab.get_by_role("row", name="shop.echo")).to_contain_text("ok")
    await tab.get_by_role("searchbox").fill("says back")
    await tab.keyboard.press("Enter")
    await expect(tab.locator("#found strong").first).to_have_text("shop · echo")


@in_both_browsers
async def test_a_cancelled_answer_stays_and_hidden_fields_dont_count(tab, server, models):
    await admit(tab, server, "gus")
    models.queue(Answer("The paid part", rest=" and more", gate=threading.Event()))
    await start_run(tab, server, "Tell a tale", "single")
    await expect(tab.locator(".members .prose")).to_have_text("The paid part")
    await tab.get_by_role("button", name="Cancel the run").click()
    await expect(tab.locator(".members")).to_contain_text(re.compile("paid part.*not whole", re.S))

    await tab.get_by_role("link", name="Run again").click()
    tokens = tab.get_by_label("Tokens in a reply")
    await tokens.fill("15")
    assert not await tokens.evaluate("field => field.validity.valid")
    await tokens.fill("0")
    await tab.locator("[value=agent]").check()
    models.queue(Answer.call("finish", summary="Told"))
    await tab.get_by_role("button", name="Start the run").click()
    await expect(tab.locator("#answer")).to_contain_text("Told")
    await expect(tab.locator("#billed")).to_contain_text("of $0.50")

    await start_run(tab, server, "Tell a tale", "single", {"Ceiling in USD": "0"})
    await expect(tab.locator("#status")).to_have_text("stopped at a limit")


@in_both_browsers
async def test_a_dropped_model_is_explained_as_it_happens(tab, server, models):
    await admit(tab, server, "hal")
    gate = threading.Event()
    models.queue(Answer.error(402, "Insufficient credits"), Answer("So", rest=" be it", gate=gate))
    await start_run(tab, server, "Decide", "single")
    await expect(tab.locator(".setback")).to_contain_text(re.compile("402: Insufficient.*Trying"))
    await expect(tab.locator(".members header code")).to_have_text("bolt/large")
    gate.set()
    await expect(tab.locator("#answer .notice")).to_contain_text("Insufficient credits")
    await expect(tab.locator(".setback")).to_have_count(0)


@pytest.fixture(scope="module")
async def hostile(home, server, models):
    """Pages of the user eve, with script in every field that others can fill."""
    bundles = [{"text/html": MARKUP}, {"text/markdown": MARKUP}, {"image/svg+xml": DRAWING}]
    bundles += [{"text/plain": ATTACK}, {"application/json": {"a": ATTACK}}]
    bundles += [{"application/javascript": SCRIPT}, {ATTACK: "x"}]
    code = (
        f"for bundle in {bundles!r}: display(bundle, raw=True)\n"
        f"print({ATTACK!r})\nraise ValueError({ATTACK!r})"
    )
    async with server.connect("eve") as agent:
        book, (cell,) = await new_notebook(agent, code, title=ATTACK)
        await agent.call("cell_execute", sessionId=book, cellId=cell)
        await agent.call("cell_create", sessionId=book, type="markdown", content=MARKUP)
        await agent.call("cell_update", sessionId=book, cellId=cell, content=f"{code}\n")
        await agent.call("file_put", sessionId=book, path="<script>.txt", content="1")

        async def run(tool, *answers, **options):
            models.queue(*answers)
            run_id = (await agent.call(tool, task=ATTACK, **options))["run_id"]

            async def has_ended():
                state = await agent.call("smartspawn_run_status", run_id=run_id)
                return state["status"] not in ("queued", "running")

            await eventually(has_ended)
            return f"/runs/{run_id}"

        graph = graph_of(("a", ATTACK, []), ("b", ATTACK, []))
        steps = [
            ("call_tool", {"provider": "shop", "tool": "echo", "arguments": {"a": ATTACK}}),
            ("call_tool", {"provider": ATTACK, "tool": ATTACK, "arguments": {}}),
            ("run_code", {"code": f"raise ValueError({ATTACK!r})", "label": ATTACK}),
        ]
        runs = [
            await run("smartspawn_run_create", graph, *[MARKUP] * 3, mode="swarm"),
            await run("smartspawn_run_create", Answer.error(400, ATTACK), models=["acme/small"]),
            await run(
                "agent_run", Answer(MARKUP, tool_calls=steps), Answer.call("finish", summary=MARKUP)
            ),
        ]
    case = {"id": ATTACK, "task": ATTACK, "check": f"raise ValueError({ATTACK!r})"}
    runs.append(f"/runs/{evaluate(home, models, 'eve', case)}")
    search = urlencode({"q": ATTACK})
    lists = ["/", "/notebooks", "/runs", f"/?{search}", "/tools?server=shop", f"/tools?{search}"]
    return [f"/notebooks/{book}", *runs, *lists]


async def test_untrusted_text_never_runs_even_without_the_policy(browser, server, hostile):
    tab = await browser.new_page(bypass_csp=True)
    asked = []
    tab.on("request", lambda request: asked.append(request.url.partition("?")[0]))
    await admit(tab, server, "eve")
    for path in hostile:
        assert (await tab.goto(server.url + path)).ok
        assert "<script>" in await tab.locator("main").text_content(), path
        assert await tab.locator("body").locator(ACTIVE).count() == 0, path
        assert await tab.locator(".prose :is([id], .cell, [data-do], form)").count() == 0, path
        assert await tab.evaluate("window.ran") is None, path
    assert not [url for url in asked if "bait" in url or not url.startswith(server.url)]
    await tab.context.close()


async def test_a_drawing_runs_no_script_in_a_tab_of_its_own(tab, server, hostile):
    await admit(tab, server, "eve")
    await tab.goto(server.url + hostile[0])
    await expect(tab.get_by_text("kept", exact=True)).to_have_count(3)
    address = await tab.locator(".output > img").get_attribute("src")
    alone = await tab.context.new_page()
    await alone.goto(server.url + address)
    seen = await alone.evaluate("[document.documentElement.tagName, window.ran, window.origin]")
    assert seen == ["svg", None, "null"]


async def test_an_eval_shows_its_table_and_leads_to_the_wrong_answer(tab, server, hostile):
    await admit(tab, server, "eve")
    await tab.goto(server.url + hostile[4])
    await expect(tab.locator("#scores tbody tr")).to_contain_text("1/2")
    await tab.locator("#misses a").click()
    await expect(tab.locator("#answer")).to_contain_text("Answer from acme/small")
    await expect(tab.get_by_role("link", name="Part of another run")).to_be_visible()


@pytest.mark.slow
async def test_every_page_fits_a_phone_and_is_accessible(tab, server, hostile):
    await tab.goto(server.url)
    await assert_usable(tab)
    await admit(tab, server, "eve")
    for path in [*hostile, f"{hostile[0]}/files", f"{hostile[0]}/history", "/runs/new", "/nowhere"]:
        await tab.goto(server.url + path)
        await assert_usable(tab)
