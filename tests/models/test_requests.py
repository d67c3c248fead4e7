"""What is sent to models that reason, call tools, or sit behind another server than OpenRouter."""

import json

import pytest

from runwright.models.chat import BudgetExceeded, ContextExceeded, ModelFailed, ToolsRefused
from runwright.testing import Answer, listed_model

pytestmark = pytest.mark.anyio

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
TASK = [{"role": "user", "content": "Look"}]


def answered(reply):
    """The next messages, by way of JSON, as after a resume."""
    results = [{"role": "tool", "tool_call_id": c.id, "content": "1"} for c in reply.tool_calls]
    return json.loads(json.dumps([reply.message, *results]))


def stream(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    events = "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
    return Answer(body=f"{events}data: [DONE]\n\n", headers={"Content-Type": "text/event-stream"})


async def test_reasoning_and_ids_go_back_to_their_author_and_to_no_other(caller, server):
    call = caller()
    server.queue(Answer(tool_calls=[("look", {"at": 1}), ("look", "{not json")]))
    first = await call("bolt/thinker", messages=TASK, tools=TOOLS)
    history = TASK + answered(first)
    server.queue(Answer.error(400))
    second = await call("bolt/thinker", "cora/deep", messages=history, tools=TOOLS)
    assert second.model == "cora/deep" and not any(each.refused for each in server.requests)
    own, other = (request.messages[1] for request in server.requests[1:])
    assert own["reasoning_details"][0]["text"] == "Thought 1 of bolt/thinker."
    assert [each["id"] for each in own["tool_calls"]] == ["call_1_0", "call_1_1"]
    assert set(other) == {"role", "content", "tool_calls"}
    assert all(each["id"].isalnum() and len(each["id"]) == 9 for each in other["tool_calls"])


async def test_the_strict_server_refuses_a_call_that_has_lost_its_reasoning(caller, server):
    call = caller()
    server.queue(Answer.call("look"))
    history = TASK + answered(await call("bolt/thinker", messages=TASK, tools=TOOLS))
    del history[1]["reasoning_details"]
    with pytest.raises(ModelFailed, match="own ids and reasoning_details"):
        await call("bolt/thinker", messages=history, tools=TOOLS)


async def test_other_servers_reasoning_is_put_together_and_sent_back(caller, server):
    server.strict = False
    signed = {"google": {"thought_signature": "s"}}
    thinking = [{"type": "thinking", "thinking": "a"}, {"type": "thinking", "thinking": "b"}]
    closing = [{"type": "thinking", "signature": "sig"}, {"type": "redacted_thinking", "data": "x"}]
    server.queue(
        stream(
            {"reasoning_content": "th", "thinking_blocks": thinking},
            {"reasoning_content": "ink", "thinking_blocks": closing},
            {"tool_calls": [{"id": "a", "function": {"name": "look"}, "extra_content": signed}]},
            {"tool_calls": [{"id": "b", "function": {"name": "look", "arguments": '{"at"'}}]},
            {"tool_calls": [{"function": {"arguments": ": 2}"}}]},
        )
    )
    call = caller()
    turn = answered(await call("fern/plain", messages=TASK, tools=TOOLS))
    await call("fern/plain", messages=TASK + turn + turn, tools=TOOLS)
    sent, again = (m for m in server.requests[1].messages if m["role"] == "assistant")
    assert sent["reasoning_content"] == "think"
    whole = {"type": "thinking", "thinking": "ab", "signature": "sig"}
    assert sent["thinking_blocks"] == [whole, closing[1]]
    first, second = sent["tool_calls"]
    assert (first["extra_content"], second["function"]["arguments"]) == (signed, '{"at": 2}')
    assert not {"a", "b"} & {each["id"] for each in again["tool_calls"]}


async def test_only_anthropic_is_asked_to_cache_and_only_when_it_pays(caller, server):
    call = caller()
    await call("anthropic/sage", cache=True)
    await call("anthropic/sage")
    await call("bolt/thinker", cache=True)
    asked = [request.body.get("cache_control") for request in server.requests]
    assert asked == [{"type": "ephemeral"}, None, None]


@pytest.mark.parametrize(
    ("model", "max_usd", "options", "effort", "limit"),
    [
        ("anthropic/sage", 5, {}, None, 4096 + 16_384),
        ("anthropic/sage", 0.5, {}, "low", None),
        ("anthropic/sage", 5, {"reasoning_effort": "xhigh"}, "high", 4096 + 16_384),
        ("anthropic/sage", 5, {"max_tokens": 2000}, "low", 2000),
        ("bolt/thinker", 5, {"reasoning_effort": "none"}, "low", 8192),
        ("echo/quick", 5, {"reasoning_effort": "none"}, "none", 4096),
        ("echo/quick", 5, {"max_tokens": 100}, "none", 100),
        ("fern/plain", 5, {"reasoning_effort": "high"}, None, 4096),
    ],
)
async def test_effort_and_room_fit_the_model_and_the_budget(
    caller, server, model, max_usd, options, effort, limit
):
    assert (await caller(max_usd)(model, **options)).text
    (request,) = server.requests
    assert request.body.get("reasoning", {}).get("effort") == effort
    assert request.max_tokens == limit or (limit is None and 4096 < request.max_tokens < 10_000)


async def test_a_small_limit_never_switches_reasoning_on(caller, server):
    efforts = {"supported_efforts": ["high", "low"], "default_effort": "high"}
    server.models.append(listed_model("x/maybe", reasoning={"mandatory": False}))
    server.models.append(listed_model("x/graded", reasoning={"mandatory": False} | efforts))
    call = caller()
    for model in ("x/maybe", "x/graded"):
        await call(model, max_tokens=2000)
    assert [each.body.get("reasoning") for each in server.requests] == [{"effort": "none"}, None]


async def test_a_model_that_must_reason_is_not_paid_for_a_reply_that_cannot_fit(caller, server):
    with pytest.raises(BudgetExceeded):
        await caller(0.003)("bolt/thinker")
    assert server.requests == []


async def test_a_limit_used_up_by_reasoning_lowers_the_effort_once_and_is_named(caller, server):
    endless = Answer("never", reasoning_tokens=10**6)
    server.queue(endless, "brief", endless, endless)
    call = caller()
    assert (await call("bolt/thinker")).text == "brief"
    assert server.requests[1].body["reasoning"] == {"effort": "low"}
    with pytest.raises(ModelFailed, match=r"limit of 20,480 tokens.*max_tokens.*reasoning_effort"):
        await call("bolt/thinker", "cora/deep", "dune/flash")
    assert len(server.requests) == 4


async def test_an_unlisted_reasoner_is_found_out_and_given_room(caller, server):
    server.models = [{"id": "local"}]
    server.script = lambda request: Answer("done", reasoning_tokens=5000)
    call = caller()
    assert (await call("local")).text == (await call("local")).text == "done"
    assert [request.max_tokens for request in server.requests] == [4096, 20_480, 20_480]


async def test_openais_reasoning_models_get_the_members_that_they_take(caller, server):
    server.models = [{"id": "gpt-5"}, {"id": "gpt-4o"}]
    price = {"prompt": 1, "completion": 4}
    call = caller(model_prices={"gpt-5": price, "gpt-4o": price}, reasoning_effort="low")
    for model in ("gpt-5", "gpt-5", "gpt-4o"):
        await call(model, temperature=0, stop=["END"])
    *refused, first, second, older = server.requests
    assert all(each.refused for each in refused) and first.body == second.body
    assert first.body["max_completion_tokens"] == 8192 and first.body["reasoning_effort"] == "low"
    assert {"max_tokens", "temperature", "stop"} <= older.body.keys() - first.body.keys()
    assert (await call.spend()).unconfirmed == 0


@pytest.mark.parametrize(
    ("message", "member"),
    [
        ("Your organization must be verified to stream this model.", "stream"),
        ("Extra inputs are not permitted: body.stream_options", "stream_options"),
        ('"llama3" does not support thinking', "reasoning_effort"),
    ],
)
async def test_a_member_that_a_server_refuses_is_left_out(caller, server, message, member):
    server.models = [{"id": "local"}]
    server.script = lambda request: Answer.error(400, message) if member in request.body else "ok"
    assert (await caller()("local", reasoning_effort="low")).text == "ok"
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (404, "No endpoints found that support tool use.", ToolsRefused),
        (400, "registry.ollama.ai/library/smol:latest does not support tools", ToolsRefused),
        (400, '"auto" tool choice requires --enable-auto-tool-choice', ToolsRefused),
        (500, "tools param requires --jinja flag", ToolsRefused),
        (400, "This model's maximum context length is 8192 tokens.", ContextExceeded),
        (400, "the request exceeds the available context size", ContextExceeded),
        (400, "prompt is too long: 9 tokens > 8 maximum", ContextExceeded),
    ],
)
async def test_refusals_that_a_caller_can_act_on_have_a_type(caller, server, status, message, kind):
    server.queue(Answer.error(status, message))
    with pytest.raises(kind):
        await caller()("fern/plain", tools=TOOLS)
    assert len(server.requests) == 1


async def test_sampling_members_go_only_to_models_that_list_them(caller, server):
    server.models.append(listed_model("x/fixed") | {"supported_parameters": ["max_tokens"]})
    call = caller()
    for model in ("x/fixed", "fern/plain"):
        await call(model, temperature=0, stop=["END"])
    assert [request.body.get("stop") for request in server.requests] == [None, ["END"]]
    assert [request.body.get("temperature") for request in server.requests] == [None, 0]
