"""Approval from a phone, on a real ntfy server. A press is the request that a button describes."""

import asyncio
import json
import secrets

import httpx2
import pytest

from runwright.home.secrets import set_secret
from tests.alerts.support import passes
from tests.approvals.support import answer, call, waiting
from tests.saved.support import run, save
from tests.support.server import PATIENCE_SECONDS
from tests.support.services import running_ntfy

pytestmark = pytest.mark.anyio

TOKEN = "tk_" + "a" * 29
# ntfy wants a bcrypt hash for a user, whose password no test uses.
USER = f"ada:$2a$10${'a' * 53}:user"


@pytest.fixture(scope="module")
def ntfy(tmp_path_factory):
    flags = ["--auth-file", tmp_path_factory.mktemp("ntfy") / "auth.db", "--auth-users", USER]
    flags += ["--auth-default-access", "deny-all", "--auth-tokens", f"ada:{TOKEN}"]
    for rule in ("*:open*:rw", "ada:*:rw", "*:half*-answers:write"):
        flags += ["--auth-access", rule]
    with running_ntfy(*flags) as service:
        yield service


class Phone:
    def __init__(self, ntfy, clock, kind="open"):
        self.topic, self.clock = f"{ntfy.url}/{kind}{secrets.token_hex(8)}", clock
        self.address = self.topic if kind == "open" else self.topic.replace("//", f"//{TOKEN}@")
        self.http = httpx2.Client(verify=False, timeout=PATIENCE_SECONDS)

    def messages(self):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        reply = self.http.get(f"{self.topic}/json?poll=1", headers=headers)
        return list(map(json.loads, reply.iter_lines()))

    async def shows(self, approval, title="needs your answer"):
        def find():
            about = (each for each in self.messages() if each.get("sequence_id") == approval.id)
            return next((each for each in about if title in each["title"]), None)

        return await passes(self.clock, find, seconds=2)

    def press(self, message, label, change=lambda body: body):
        (button,) = [each for each in message["actions"] if each["label"] == label]
        request = {"content": change(button["body"]), "headers": button.get("headers")}
        self.http.request(button["method"], button["url"], **request).raise_for_status()


async def test_a_token_gives_one_answer_to_one_approval(make_app, home, shop, ntfy, clock):
    phone = Phone(ntfy, clock)
    app = make_app(user="ada", approve_via=phone.address)
    texts = ["pay\u202e 10\u200b\nApproval x", "two", "three"]
    calls = [call(app, channel="#a", text=text) for text in texts]
    calls.append(call(app, user="eve", channel="#a", text="of another user"))
    asked = sorted(await waiting(app, 3), key=lambda each: texts.index(each.arguments["text"]))
    first, second, third = [await phone.shows(each) for each in asked]
    assert "| pay<U+202E> 10<U+200B>\n    | Approval x" in first["message"]
    assert first["message"].isascii() and 'channel: "#a"' in first["message"]
    token = first["actions"][0]["body"].split()[-1]
    assert token.encode() not in b"".join(f.read_bytes() for f in home.glob("runwright.db*"))

    phone.press(first, "Approve", lambda body: body.replace(asked[0].id, asked[1].id))
    phone.press(second, "Deny", lambda body: body.replace("deny", "approve"))
    for noise in ("hello", "a b c", f"{asked[1].id} approve é", "{}"):
        phone.press(second, "Deny", lambda _body, noise=noise: noise)
    await answer(app, asked[2], arguments={"channel": "#a", "text": "edited"})
    phone.press(third, "Approve")
    for label in ("Approve", "Approve", "Deny"):
        phone.press(first, label)
    assert (await calls[0])["successful"] and await waiting(app) == [asked[1]]

    ntfy.stop()
    await asyncio.to_thread(ntfy.start)
    phone.press(second, "Deny")
    assert (await calls[1])["error_code"] == "denied"
    assert (await calls[2])["successful"] and sorted(shop.posts) == ["edited", texts[0]]
    assert (await app.approvals.get("ada", asked[0].id)).answered_via == "phone"
    ended = await phone.shows(asked[2], "No longer waiting")
    assert "edited arguments" in ended["message"] and "actions" not in ended
    assert "another user" not in str(phone.messages())
    calls[3].cancel()


async def test_a_corrected_topic_gets_the_calls_that_wait(make_app, shop, ntfy, clock):
    app = make_app(user="ada")
    posting = call(app)
    (asked,) = await waiting(app)
    began = clock.now()
    for phone in (Phone(ntfy, clock), Phone(ntfy, clock)):
        set_secret(app.settings, "RUNWRIGHT_APPROVE_VIA", phone.address)
        app.alerts.start()
        message = await phone.shows(asked)
    phone.press(message, "Approve")
    assert (await posting)["successful"] and (clock.now() - began).days == 0


async def test_what_cannot_be_shown_whole_gets_a_link_and_no_button(make_app, shop, ntfy, clock):
    phone = Phone(ntfy, clock)
    app = make_app(user="ada", approve_via=phone.address, public_url="https://jobs.test")
    texts = ["é" * 1500, "password=hunter2", '"' * 1400]
    calls = [call(app, channel="#a", text=text) for text in texts]
    for asked in await waiting(app, 3):
        message, text = await phone.shows(asked), asked.arguments["text"]
        assert message["click"] == f"https://jobs.test/approvals?id={asked.id}"
        fits = text == texts[2]
        assert ("actions" in message) == fits and (json.dumps(text) in message["message"]) == fits
        assert "hunter2" not in str(message) and "é" not in message["message"]
    await answer(app, *await waiting(app, 3), approve=False)
    await asyncio.gather(*calls)


@pytest.mark.parametrize("kind", ["closed", "half"])
async def test_a_press_while_runwright_is_down_counts_behind_a_token(
    make_app, shop, ntfy, clock, kind
):
    phone = Phone(ntfy, clock, kind)
    app = make_app(user="ada", approve_via=phone.address)
    await save(
        app,
        "post",
        "from sandbox_py.servers import shop\nasync def main(): await shop.post('#a', 'hi')",
    )
    run_id = await app.saved.start("ada", "post", {})
    (asked,) = await waiting(app)
    message = await phone.shows(asked)
    assert message["title"] == "post needs your answer"
    assert (TOKEN in str(message)) == (kind == "closed")
    await app.aclose()

    phone.press(message, "Approve")
    app = make_app(user="ada", approve_via=phone.address)
    app.alerts.start(is_serving=True)
    assert (await app.runs.wait_or_cancel("ada", run_id)).status == "completed"
    assert shop.posts == ["hi"]
    (tried,) = await make_app(approve_via=phone.topic).alerts.test()
    assert "may not read" in tried.problem


async def test_a_repeat_and_an_outcome_have_their_own_buttons(make_app, shop, ntfy, clock):
    phone = Phone(ntfy, clock)
    app = make_app(user="ada", approve_via=phone.address, confirm="off", replay_wait=0.05)
    code = """
        from sandbox_py import state
        from sandbox_py.servers import shop
        async def main(text: str, fails: bool = False):
            await shop.post("#a", text)
            assert not fails
            print(await shop.die())
    """
    await save(app, "post", code)
    await run(app, "post", text="at 9:00", fails=True)
    running = asyncio.create_task(run(app, "post", text="at 9:01"))
    (repeat,) = await waiting(app)
    message = await phone.shows(repeat)
    assert [each["label"] for each in message["actions"]] == ["Done already", "Send as new", "Deny"]
    assert "at 9:00" in message["message"] and "at 9:01" in message["message"]
    phone.press(message, "Done already")
    assert (await running).status == "completed" and shop.posts == ["at 9:00"]

    (outcome,) = await waiting(app)
    phone.press(await phone.shows(outcome), "It arrived")
    await waiting(app, 0)
    assert (await app.approvals.get("ada", outcome.id)).state == "skipped"
