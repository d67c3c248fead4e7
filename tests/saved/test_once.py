"""A job sends each thing once from one run to the next, or else asks a person."""

import asyncio
import json

import pytest

from runwright import AsyncRunwright
from tests.approvals.support import answer, waiting
from tests.saved.support import YEARLY, call, data, fire, run, save
from tests.support.api import Api
from tests.support.server import PATIENCE_SECONDS, eventually

pytestmark = pytest.mark.anyio

HEAD = """
import asyncio, time
from sandbox_py import call_tool, each, job, state
from sandbox_py.servers import shop
"""
INBOX = f"""{HEAD}
async def main(names: list[str], fails_at: str = "", words: str = "") -> None:
    '''Post what is new.'''
    for name in names:
        if name not in state.setdefault("seen", []):
            assert name != fails_at
            if (await shop.post("#a", name + words))["successful"]:
                state["seen"].append(name)
"""
WITH_EACH = f"""{HEAD}
async def main(names: list[str], bad: str = "", words: str = "") -> list:
    '''Post what is new.'''
    sizes = state.setdefault("sizes", [])

    async def send(name):
        sizes.append(len(name))
        await shop.post("#a", name + words)
        assert name != bad, "malformed"
        return {{name}}

    return [min(done) for done in await each(names, send)]
"""
LOSES_ITS_ANSWER = f"""{HEAD}
async def main(names: list[str]) -> list:
    '''The server dies in each call of `die`.'''
    outcomes = []
    for name in (name for name in names if name not in state):
        sent = await (shop.die() if name == "b" else shop.post("#a", name))
        outcomes.append(sent["outcome"])
        if sent["successful"]:
            state[name] = True
    return outcomes
"""
ABC = ["a", "b", "c"]


@pytest.fixture
def app(make_app, shop):
    return make_app(tool_search="keyword", replay_wait=0.05)


async def as_run(app, name, /, **arguments):
    ended = await run(app, name, **arguments)
    return ended.data.get("result"), ended.error


async def as_call(app, name, /, **arguments):
    result = await call(app, name, **arguments)
    return result["data"], result["error"]


both_ways = pytest.mark.parametrize("start", [as_run, as_call])


async def test_a_failed_runs_writes_are_carried_to_any_next_run(make_app, shop, database_url):
    app = make_app(database_url=database_url)
    await save(app, "inbox", INBOX)
    assert "AssertionError" in (await as_run(app, "inbox", names=ABC, fails_at="b"))[1]
    assert "AssertionError" in (await as_call(app, "inbox", names=ABC, fails_at="c"))[1]
    await save(app, "inbox", INBOX + "# A new version.")
    assert await as_run(app, "inbox", names=ABC) == (None, None)
    assert shop.posts == ABC and await app.saved.state("ada", "inbox") == {"seen": ABC}

    await app.saved.set_state("ada", "inbox", {})
    await data(app, "inbox", names=["a"])
    assert shop.posts == [*ABC, "a"] and not await app.approvals.latest("ada")


@both_ways
async def test_a_tool_with_no_state_means_each_runs_writes_anew(app, shop, start):
    code = "from sandbox_py.servers import shop\nasync def main():\n    'Greet.'\n"
    await save(app, "greet", code + "    await shop.post('#a', 'morning')\n    1 / 0")
    for _ in range(2):
        assert "ZeroDivisionError" in (await start(app, "greet"))[1]
    assert shop.posts == ["morning", "morning"]


@both_ways
async def test_a_write_in_other_words_waits_for_a_person(app, shop, start):
    await save(app, "inbox", INBOX)
    await start(app, "inbox", names=["a", "b", "c", "x"], fails_at="x", words=" at 9")
    ending = asyncio.create_task(start(app, "inbox", names=["d", *ABC], words=" at 10"))
    seen = []
    for decision in [{}, {"skip": True}, {"skip": True}, {"approve": False}]:
        (asked,) = await waiting(app)
        seen.append((asked.kind, asked.arguments["text"], asked.earlier.arguments["text"]))
        await answer(app, asked, **decision)
    assert await ending == (None, None)
    assert seen[1:] == [("repeat", f"{name} at 10", f"{name} at 9") for name in ABC]
    assert shop.posts == ["a at 9", "b at 9", "c at 9", "d at 10"]
    assert await app.saved.state("ada", "inbox") == {"seen": ["d", "a", "b"]}


async def test_a_write_that_a_later_run_left_out_is_asked_and_then_forgotten(app, shop):
    await save(app, "inbox", INBOX)
    await call(app, "inbox", names=["a", "x"], fails_at="x")
    await data(app, "inbox", names=[])
    ending = asyncio.create_task(data(app, "inbox", names=["a"]))
    (asked,) = await waiting(app)
    assert asked.earlier.arguments == asked.arguments
    await answer(app, asked)
    await ending
    await data(app, "inbox", names=["b"])
    assert shop.posts == ["a", "a", "b"]


async def test_a_write_that_was_seen_beside_a_new_one_is_still_asked_if_it_returns(app, shop):
    await save(app, "inbox", INBOX)
    await call(app, "inbox", names=["a", "x"], fails_at="x")
    for names, decision in [(["d"], {}), (["e", "a"], {"skip": True})]:
        ending = asyncio.create_task(data(app, "inbox", names=names))
        await answer(app, *await waiting(app), **decision)
        await ending
    assert shop.posts == ["a", "d", "e"]


async def test_no_rule_answers_a_repeat_but_an_allowance_for_one_does(make_app, shop):
    app = make_app(confirm="writes", replay_wait=0.05)
    await save(app, "inbox", INBOX)
    ending = asyncio.create_task(call(app, "inbox", names=["a", "x"], fails_at="x"))
    await answer(app, *await waiting(app), always=True)
    await ending
    ending = asyncio.create_task(data(app, "inbox", names=["d", "e", "f"]))
    (asked,) = await waiting(app)
    await answer(app, asked, next_calls=2)
    await ending
    assert asked.kind == "repeat" and shop.posts == ["a", "d", "e", "f"]


@pytest.mark.parametrize(
    ("decision", "then", "sends"),
    [({"skip": True}, "ok", 1), ({}, "unknown", 2), ({"approve": False}, "refused", 1)],
    ids=["it arrived", "send it again", "never send it"],
)
async def test_an_unknown_outcome_is_a_question_and_the_job_goes_on(
    app, shop, decision, then, sends
):
    await save(app, "inbox", LOSES_ITS_ANSWER)
    assert await as_run(app, "inbox", names=ABC) == (["ok", "unknown", "ok"], None)
    assert await data(app, "inbox", names=[*ABC, "d"]) == ["unknown", "ok"]
    (asked,) = await waiting(app)
    assert (asked.kind, asked.name, asked.within) == ("outcome", "shop.die", "inbox@1")
    await answer(app, asked, **decision)
    assert await data(app, "inbox", names=ABC) == [then]
    assert len(shop.calls("die")) == sends and shop.posts == ["a", "c", "d"]


async def test_deleting_a_tool_drops_what_it_carries(app, shop):
    await save(app, "inbox", LOSES_ITS_ANSWER)
    await data(app, "inbox", names=["b"])
    await save(app, "items", WITH_EACH)
    await call(app, "items", names=["a", "b"], bad="b")
    for name in ("inbox", "items"):
        await app.saved.delete("ada", name)
    assert await app.approvals.pending("ada") == []
    await save(app, "items", WITH_EACH)
    assert await data(app, "items", names=["a", "b"]) == ["a", "b"]
    assert shop.posts == ["a", "b", "a", "b"]


async def test_a_waiting_write_and_those_before_it_outlast_every_change_around_them(make_app, shop):
    await save(app := make_app(confirm="writes"), "inbox", INBOX)

    async def fire():
        made = await app.schedules.create("ada", "inbox", YEARLY, {"names": ["a", "b"]})
        return made.schedule_id, await app.schedules.run_now("ada", made.schedule_id)

    await app.runs.start("service")
    schedule_id, _ = await fire()
    await answer(app, *await waiting(app))
    await waiting(app)
    await app.schedules.delete("ada", schedule_id)
    await app.runs.prune("ada", 0)
    schedule_id, run_id = await fire()
    (asked,) = await waiting(app)
    await app.aclose()

    await save(app := make_app(confirm="writes"), "inbox", "def main(names: list[str]): pass")
    await app.schedules.pause("ada", schedule_id)
    await app.runs.prune("ada", 0)
    await answer(app, asked)
    assert await app.runs.wait("ada", run_id) == "completed" and shop.posts == ["a", "b"]


async def test_calls_take_turns_and_the_one_that_waits_says_for_what(make_app, shop, database_url):
    app, other = (make_app(confirm="writes", database_url=database_url) for _ in range(2))
    await save(app, "inbox", INBOX)
    first = await app.saved.start("ada", "inbox", {"names": ["a"]})
    ending = asyncio.create_task(app.runs.wait("ada", first))
    (asked,) = await waiting(app)
    second = await other.saved.start("ada", "inbox", {"names": ["a"]})
    others = asyncio.gather(other.runs.wait("ada", second), data(other, "inbox", names=["a"]))

    async def reason():
        status = await app.runs.status("ada", second)
        return status.status == "waiting" and status.waiting_for

    assert await eventually(reason) == f"inbox runs one call at a time, and waits for run {first}."
    await answer(app, asked)
    assert [await ending, *await others] == ["completed", "completed", None]
    assert shop.posts == ["a"]


async def test_calls_at_once_each_see_the_last_ones_state(app):
    code = "async def main():\n    'Count.'\n    n = state.get('n', 0)\n    await shop.look()\n"
    await save(app, "count", HEAD + code + "    state['n'] = n + 1")
    await asyncio.gather(*(data(app, "count") for _ in range(5)), run(app, "count"))
    assert await app.saved.state("ada", "count") == {"n": 6}


@both_ways
async def test_each_goes_on_past_a_bad_item_and_tries_only_that_again(app, shop, start):
    await save(app, "load", WITH_EACH)
    for _ in range(2):
        _, error = await start(app, "load", names=["a", "bb", "ccc"], bad="bb")
        assert error.startswith("1 item failed, and will be tried again. bb: AssertionError: malf")
        assert await app.saved.state("ada", "load") == {"sizes": [1, 3]}
    assert await start(app, "load", names=["dddd", "a", "bb"]) == (["dddd", "bb"], None)
    assert shop.posts == ["a", "bb", "ccc", "dddd"]
    assert await app.saved.state("ada", "load") == {"sizes": [1, 3, 4, 2]}


async def test_an_unchecked_failure_fails_only_its_item(app, shop):
    code = """
async def main():
    'Post.'
    async def send(name):
        await call_tool("shop", "post", {"channel": "#a"} | ({"text": name} if name else {}))
    await each(["a", "", "c"], send)
"""
    await save(app, "load", HEAD + code)
    assert "1 item failed" in (await call(app, "load"))["error"] and shop.posts == ["a", "c"]


async def test_each_tells_functions_apart_but_follows_one_that_is_renamed(app, shop):
    def code(*names):
        functions = [f"async def {name}(x): await shop.post('#a', '{name} ' + x)" for name in names]
        calls = [f"    await each(['1'], {name})" for name in names]
        return "\n".join([HEAD, *functions, "async def main():\n    'Go.'", *calls])

    for names in (["load"], ["load", "archive"], ["insert", "archive"]):
        await save(app, "steps", code(*names))
        await data(app, "steps")
    assert shop.posts == ["load 1", "archive 1"]


async def test_a_wrapped_function_keeps_its_keys_and_one_in_a_variable_has_its_own(app, shop):
    functions = [f"async def {n}(x): await shop.post('#a', '{n} ' + x)" for n in ("load", "file")]
    for line in [
        "for step in (load, file): await each(['1'], step)",
        "await each(['1'], lambda x: asyncio.wait_for(load(x), 30))",
    ]:
        await save(
            app, "steps", "\n".join([HEAD, *functions, f"async def main():\n 'Go.'\n {line}"])
        )
        await data(app, "steps")
    assert shop.posts == ["load 1", "file 1"]


async def test_an_item_is_not_done_until_those_inside_it_are(app, shop):
    code = """
async def main(bad: str = ""):
    'Post each mail, and each of its files.'
    async def attach(name):
        assert name != bad
        await shop.post("#a", name)
    async def forward(mail):
        await shop.post("#a", mail)
        await each([mail + "1", mail + "2"], attach)
    await each(["m"], forward)
"""
    await save(app, "mails", HEAD + code)
    assert "m > m1" in (await call(app, "mails", bad="m1"))["error"]
    await data(app, "mails")
    assert shop.posts == ["m", "m2", "m1"]


async def test_an_item_is_not_done_while_its_write_may_not_have_arrived(app, shop):
    code = (
        "async def go(x): print(await shop.die())\nasync def main():\n 'Go.'\n await each([1], go)"
    )
    await save(app, "load", HEAD + code)
    for decision in ({}, {"skip": True}):
        assert "may not have arrived" in (await call(app, "load"))["error"]
        await answer(app, *await waiting(app), **decision)
    await data(app, "load")
    assert len(shop.calls("die")) == 2


async def test_a_failed_run_names_the_writes_that_it_did_not_repeat(app, shop):
    code = "async def main():\n 'Go.'\n await each([0], lambda n: 1 / n)\n state['n'] = 1\n"
    await save(app, "daily", f"{HEAD}{code} await shop.post('#a', 'daily')")
    errors = [(await call(app, "daily"))["error"] for _ in range(2)]
    assert ["weren't sent: shop.post" in each for each in errors] == [False, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("await each([{'id': 1}], print)", "key=lambda item"),
        ("await each([(1, 2), (1, 3)], print, key=min)", "Two items have the key '1'"),
        ("await each('abc', print)", "takes a list"),
        ("[await each([1], lambda x: print(x, n)) for n in range(2)]", "would skip it"),
        ("[await each([(1, r)], print, key=lambda i: i[0]) for r in 'AB']", "would skip it"),
        ("state['seen'] = {1}", "state['seen'] is a set, which would not come back. Store `sorted"),
        ("state.update(at=(1, 2))", "is a tuple"),
        ("state['at'] = job.scheduled_at.date()", "is a date, which would not come back"),
        ("job.event.json()", "no webhook or watched folder started this call"),
        ("state.setdefault('seen', {7: True})", "has the key 7, which would come back as text"),
        ("state[7] = True", "state has the key 7"),
        ("state['mean'] = float('nan')", "state['mean'] is nan"),
    ],
)
async def test_what_would_go_wrong_later_is_refused_at_once(app, shop, line, message):
    code = f"async def main():\n    'Go.'\n    {line}\n    await shop.post('#a', 'x')"
    await save(app, "odd", HEAD + code)
    assert message in (await call(app, "odd"))["error"] and shop.posts == []


@pytest.mark.parametrize("value", ["time", "'x' * 2**20"], ids=["no JSON", "too large"])
async def test_a_state_that_cant_be_kept_repeats_no_write(app, shop, value):
    code = "async def main():\n    'Go.'\n    await shop.post('#a', 'x')\n"
    await save(app, "odd", f"{HEAD}{code}    state.setdefault('a', []).append({value})")
    for _ in range(2):
        assert "state" in (await call(app, "odd"))["error"]
    assert shop.posts == ["x"]


async def test_a_replay_skips_the_items_that_are_done_and_has_their_results(make_app, shop):
    app = make_app(confirm="writes", approval_hold=0, replay_wait=0.05)
    await save(app, "load", WITH_EACH)
    ending = asyncio.create_task(run(app, "load", names=["a", "bb"]))
    for _ in range(2):
        (asked,) = await waiting(app)
        await eventually(lambda: is_suspended(app, asked.run_id))  # noqa: B023
        await answer(app, asked)
    assert (await ending).data["result"] == ["a", "bb"] == shop.posts
    assert await app.saved.state("ada", "load") == {"sizes": [1, 2]}


async def is_suspended(app, run_id):
    return (await app.runs.events("ada", run_id, last=1))[0].message == "Waiting: approval"


async def test_a_replay_gets_its_results_in_the_order_that_they_came(make_app, shop):
    code = """
from sandbox_py import fetch

async def main(url: str):
    'Note each as it ends.'
    ended = []
    async def slow():
        await fetch(url + "/hold")
        ended.append("slow")
    async def fast():
        await fetch(url + "/rates")
        ended.append("fast")
        await fetch(url + "/release")
    await asyncio.gather(slow(), fast())
    await shop.post("#a", " ".join(ended))
"""
    with Api() as api:
        app = make_app(confirm_tools="shop.post", approval_hold=0, allow_host=[api.host])
        await save(app, "race", HEAD + code, uses=["shop.post", api.url])
        ending = asyncio.create_task(run(app, "race", url=api.url))
        (asked,) = await waiting(app)
        await eventually(lambda: is_suspended(app, asked.run_id))
        await answer(app, asked)
        assert (await ending).status == "completed" and shop.posts == ["fast slow"]


async def test_an_outer_job_that_fails_doesnt_repeat_an_inner_ones_write(app, shop):
    inner = "async def main():\n    'Count.'\n    await shop.post('#a', 'hi')\n    state['n'] = 1"
    await save(app, "inner", HEAD + inner)
    outer = (
        "async def main(ok: bool):\n    'Go.'\n    await call_tool('saved', 'inner')\n    assert ok"
    )
    await save(app, "outer", HEAD + outer)
    await run(app, "outer", ok=False)
    assert (await run(app, "outer", ok=True)).status == "completed" and shop.posts == ["hi"]
    await run(app, "outer", ok=True)
    assert shop.posts == ["hi", "hi"]


async def test_a_firing_knows_its_tick_and_that_of_the_last_success(app):
    code = (
        "async def main():\n    'Go.'\n    assert not state\n    return job.since, job.scheduled_at"
    )
    await save(app, "window", HEAD + code)
    schedule = await app.schedules.create("ada", "window", YEARLY)
    windows = []
    for state in ({}, {"fails": True}, {}):
        await app.saved.set_state("ada", "window", state)
        run_id = await app.schedules.run_now("ada", schedule.schedule_id)
        windows.append((await app.runs.wait_or_cancel("ada", run_id)).data.get("result"))
    (never, first), failed, (since, last) = json.loads(json.dumps(windows))
    assert never is None and failed is None and since == first < last


async def test_a_schedule_with_a_bad_item_goes_on_and_says_why_until_it_recovers(app, shop):
    await save(app, "load", WITH_EACH)
    made = await app.schedules.create("ada", "load", YEARLY, {"names": ["a", "b"], "bad": "a"})

    async def fired():
        await fire(app, made.schedule_id)
        return await app.schedules.get("ada", made.schedule_id)

    for _ in range(4):
        failing = await fired()
    assert failing.state == "active" and "4 failed firings" in failing.problem
    await app.schedules.edit("ada", made.schedule_id, arguments={"names": ["a", "b"]})
    assert (await fired()).problem is None and shop.posts == ["a", "b"]


async def test_each_works_in_a_plan_and_remembers_nothing(app):
    code = "from sandbox_py import each\nreturn await each([1, 2], lambda n: n * 2)"
    for _ in range(2):
        assert (await app.sandbox.run_plan(code, broker=app.broker("ada"))).result == [2, 4]


async def test_a_replays_questions_about_repeats_replace_the_earlier_ones(make_app, shop):
    code = f"""{HEAD}
async def main(fails: bool = False):
    await asyncio.gather(*(shop.post("#a", f"{{name}} at {{time.time()}}") for name in "ab"))
    assert not fails, state
"""
    await save(first := make_app(replay_wait=0.05), "inbox", code)
    await run(first, "inbox", fails=True)
    run_id = await first.saved.start("ada", "inbox", {})
    answered, left = await waiting(first, 2)
    await first.runs.drain(PATIENCE_SECONDS)
    assert await is_suspended(first, run_id)
    await (app := make_app(replay_wait=0.05)).runs.start()
    await answer(app, answered, skip=True)

    async def is_replaced():
        return (await app.approvals.get("ada", left.id)).state == "withdrawn"

    await eventually(is_replaced)
    assert {each.kind for each in await waiting(app, 2)} == {"repeat"} and len(shop.posts) == 2


async def test_a_program_waits_through_a_turn_unless_the_run_ahead_needs_a_person(
    shop, home, tmp_path
):
    (signs := tmp_path / "signs").mkdir()
    code = f"""{HEAD}
import os
async def main():
    while not os.listdir("{signs}"):
        await asyncio.sleep(0.02)
    await shop.post("#a", str(state))
"""
    async with AsyncRunwright(home=home, confirm="writes", mount=[str(signs)]) as client:
        await client.saved.save("slow", code)
        runs = [await client.saved.start("slow") for _ in range(2)]

        async def the_one_behind():
            return [x for x in runs if (await client.runs.status(x)).status == "waiting"]

        (behind,) = await eventually(the_one_behind)
        waits = asyncio.create_task(client.runs.wait(behind))
        assert (await client.runs.wait(behind, timeout=0.2)).status == "waiting"
        assert not waits.done()
        (signs / "go").touch()
        assert (await waits).status == "waiting"
        (asked,) = await client.approvals.list()
        await client.approvals.approve(asked.id, always=True)
        assert (await client.runs.wait(behind)).status == "completed"
