"""Errors and lists of models, in the shapes that each kind of server gives them."""

import json

import pytest

from runwright import InvalidInput, Unavailable
from runwright.models.chat import ContextExceeded, ModelFailed, ToolsRefused
from runwright.testing import Answer

pytestmark = pytest.mark.anyio

WORDS = "Words that no pattern knows"
SHORTEN, CREDIT, LATER = "Shorten the task", "Add credit", "Try again later"


def openai(status, message=WORDS, headers=None, **members):
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return Answer(status=status, headers=headers or {}, body={"error": error | members})


def openrouter(status, **metadata):
    error = {"code": status, "message": "Provider returned error", "metadata": metadata}
    return Answer(status=status, body={"error": error})


def gemini(status, message, *details):
    error = {"code": status, "message": message, "status": "SOME_STATUS", "details": details}
    return Answer(status=status, body=json.dumps([{"error": error}]))


def streamed(data, event="message"):
    body = f"event: {event}\ndata: {json.dumps(data)}\n\n"
    return Answer(body=body, headers={"Content-Type": "text/event-stream"})


TOO_LONG = [
    openai(400, code="context_length_exceeded", param="messages"),
    openai(400, "Set temperature or max_completion_tokens", code="context_length_exceeded"),
    openai(500, type="exceed_context_size_error", code=500),
    openai(413, type="request_too_large"),
    openai(429, "Request too large for this model", type="tokens", code="rate_limit_exceeded"),
    openai(400, "litellm.ContextWindowExceededError: no", param="None", code="400"),
    openai(400, "'max_tokens' or 'max_completion_tokens' is past the context length of 9"),
    openai(400, "This model's maximum prompt length is 8"),
    openrouter(400, error_type="context_length_exceeded"),
    openrouter(400, raw=json.dumps(openai(400, code="context_length_exceeded").body)),
    gemini(400, "The input token count (9) exceeds the maximum"),
    Answer(status=400, body={"error": "the input length exceeds the context length"}),
    streamed({"error": {"code": "context_length_exceeded", "message": WORDS}}),
    streamed({"object": "error", "code": 400, "message": "maximum context length is 8"}),
]
# An answer, how often it is tried, and what the error then says.
OTHERS = [
    (openai(429, type="insufficient_quota"), 1, CREDIT),
    (openai(429, code="credit_balance_exhausted"), 1, CREDIT),
    (openai(429, type="budget_exceeded", code="429"), 1, CREDIT),
    (openai(429, details={"error_code": "enforced_spend_limit_reached"}), 1, CREDIT),
    (openai(400, "Your credit balance is too low"), 1, CREDIT),
    (openai(429, "The context window is busy", code="rate_limit_exceeded"), 3, "Wait a little"),
    (openai(429, headers={"retry-after-ms": "9000000"}), 1, "Wait a little"),
    (openai(429, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), 1, "Wait a little"),
    (openai(429, headers={"Retry-After": "soon"}), 3, "Wait a little"),
    (gemini(429, "Quota exceeded", {"retryDelay": "0s"}), 3, "429: Quota exceeded. Wait"),
    (gemini(429, "Quota exceeded", {"retryDelay": "9000s"}), 1, "Wait a little"),
    (gemini(400, WORDS, {"reason": "API_KEY_INVALID"}), 1, "Check OPENROUTER_API_KEY"),
    (openai(400, code="content_filter"), 1, "Reword the task"),
    (openai(400, "max_tokens is too large: 4096", param="max_tokens"), 1, "Lower max_tokens"),
    (openai(400, "Bad role near 'temperature'", param="messages[0].role"), 1, "Bad role"),
    (openai(500, headers={"x-should-retry": "false"}), 1, WORDS),
    (openai(409, headers={"x-should-retry": "true"}), 3, WORDS),
    *((Answer(status=status, body=WORDS), 3, LATER) for status in (507, 520, 521, 522, 523, 530)),
    (openai(501), 1, "Name another model"),
    (Answer(status=400, body={"error": "Bad Request", "message": WORDS}), 1, WORDS),
    (Answer(status=422, body={"detail": [{"loc": ["body"], "msg": WORDS}]}), 1, WORDS),
    (Answer(status=400, body={"problem": WORDS}), 1, WORDS),
    (streamed({"type": "overloaded_error", "message": WORDS}, "error"), 3, WORDS),
    (streamed({"error": {"type": "invalid_request_error", "message": WORDS}}), 1, "error 400"),
]


async def test_an_error_is_known_by_its_code_and_tried_again_only_if_it_may_pass(caller, server):
    call = caller()
    cases = [(answer, ContextExceeded, 1, SHORTEN) for answer in TOO_LONG]
    cases += [(answer, ModelFailed, tries, said) for answer, tries, said in OTHERS]
    cases += [(openai(400, param="tools", code="unsupported_parameter"), ToolsRefused, 1, WORDS)]
    wrong = []
    for answer, kind, tries, said in cases:
        server.requests.clear()
        server.script = lambda _request, answer=answer: answer
        with pytest.raises(ModelFailed) as failed:
            await call("fern/plain", temperature=0)
        if (failed.type, len(server.requests)) != (kind, tries) or said not in str(failed.value):
            wrong.append((answer.body, len(server.requests), failed.value))
    assert wrong == []


async def test_the_member_that_an_error_names_is_left_out(caller, server):
    cases = [
        (member, openai(400, param=member, code=code))
        for member in ("max_tokens", "temperature", "stop", "stream_options", "reasoning_effort")
        for code in ("unsupported_parameter", None)
    ]
    cases += [
        ("max_tokens", openai(400, "Send max_completion_tokens, please", param="None")),
        ("stream_options", openai(400, param="stream_options.include_usage")),
        ("stop", gemini(400, 'Unknown name "stop": Cannot find field')),
        ("stop", openai(400, "Unrecognized request argument supplied: stop")),
    ]
    server.models = [{"id": f"local-{number}"} for number in range(len(cases))]
    call = caller()
    for number, (member, refusal) in enumerate(cases):
        server.requests.clear()
        server.queue(refusal, "ok")
        await call(f"local-{number}", temperature=0, stop=["END"], reasoning_effort="low")
        before, after = server.requests
        assert before.body.keys() - after.body.keys() == {member} and after.max_tokens


async def test_a_refused_effort_is_reported_and_other_efforts_are_still_sent(caller, server):
    server.models = [{"id": "local"}]
    server.queue(openai(400, param="reasoning_effort", code="unsupported_value"))
    call = caller()
    for effort in ("max", "max", "low"):
        await call("local", reasoning_effort=effort)
    sent = [each.body.get("reasoning_effort") for each in server.requests]
    assert sent == ["max", None, None, "low"] and call.events == ["reasoning_refused"]


async def test_lists_of_models_in_other_shapes(caller, server):
    catalogue = caller().app.models.catalogue
    for listed, context in [
        ([{"id": "m", "type": "chat", "context_length": 9}, {"id": "e", "type": "embedding"}], 9),
        (["m"], None),
        ({"models": [{"name": "m", "context_length": 9}]}, 9),
        ({"data": [{"id": "m", "name": "Pretty", "context_window": 9}, None]}, 9),
        ({"data": [{"id": "m", "max_context_length": 9}], "has_more": True, "last_id": "m"}, 9),
        ({"data": [{"id": "m", "context_length": "8k", "supported_parameters": {}}]}, None),
    ]:
        server.list_answer = Answer(body=json.dumps(listed))
        models = await catalogue.all(refresh=True)
        assert [(each.id, each.context_tokens) for each in models] == [("m", context)], listed


async def test_an_error_in_place_of_the_list_is_shown(caller, server):
    server.list_answer = Answer(body=openai(400).body)
    with pytest.raises(Unavailable, match=WORDS):
        await caller().app.models.catalogue.all()


async def test_litellms_models_are_not_taken_to_be_free_on_loopback(caller, server):
    server.models = [{"id": "paid", "created": 1677610602, "owned_by": "openai"}]
    catalogue = caller().app.models.catalogue
    for model in ("paid", "unlisted"):
        with pytest.raises(InvalidInput, match="RUNWRIGHT_MODEL_PRICES"):
            await catalogue.get(model)
    assert (await caller(model_prices={"paid": {"prompt": 0, "completion": 0}})("paid")).text
