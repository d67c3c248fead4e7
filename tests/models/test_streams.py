"""Answers as they are written, streams that stall or break, and what errors say."""

import asyncio
import json
import threading

import pytest

from runwright import Unavailable
from runwright.models.chat import ModelFailed
from runwright.testing import Answer
from tests.support.ports import free_port
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

MODEL = "fern/plain"


def events(*lines):
    body = "".join(
        f"data: {line if isinstance(line, str) else json.dumps(line)}\n\n" for line in lines
    )
    return Answer(body=body, headers={"Content-Type": "text/event-stream; charset=utf-8"})


def text(content, finish=None):
    return {"choices": [{"delta": {"content": content}, "finish_reason": finish}]}


async def test_text_is_shown_as_it_comes_but_no_part_of_the_key(caller, server):
    gate, shown = threading.Event(), []

    async def on_text(so_far):
        shown.append(so_far)
        gate.set()

    server.queue(Answer(f"It is {server.api_key[:12]}", rest=f"{server.api_key[12:]}.", gate=gate))
    reply = await caller()(MODEL, on_text=on_text)
    assert (shown[0], reply.text) == ("It is ", "It is [key].")


async def test_cancelling_stops_the_bill_and_the_record_gives_the_rest_back(caller, server):
    server.queue(Answer("A start", rest="word " * 3000, gate=threading.Event()))
    call, started = caller(), asyncio.Event()

    async def on_text(_so_far):
        started.set()

    task = asyncio.create_task(call(MODEL, on_text=on_text))
    await started.wait()
    whole = server.bill
    task.cancel()

    async def settled():
        return not (await call.spend()).unconfirmed

    await eventually(settled)
    assert server.requests[0].aborted and 0 < server.bill < whole / 100
    assert (await call.spend()).usd_estimate == pytest.approx(server.bill, abs=1e-9)


@pytest.mark.parametrize("start", ["", "A start"])
async def test_a_silent_model_leaves_time_for_its_fallback(caller, server, start):
    server.queue(Answer(start, rest="too late" if start else "", gate=threading.Event()))
    call = caller(model_idle_timeout=1)
    assert (await call("echo/quick", MODEL)).model == MODEL
    assert [request.model for request in server.requests] == ["echo/quick", MODEL]


async def test_the_last_model_may_be_slow(caller, server):
    server.queue(Answer("slow", delay=0.3))
    assert (await caller(model_idle_timeout=0.01)(MODEL)).text == "slow"


@pytest.mark.parametrize(
    "broken",
    [
        Answer("half", rest=" of it", drop=True),
        events(text("half")),
        events(text("half"), "{not json"),
        events(text("half"), {"error": {"code": 502, "message": "gone"}}),
        events({"choices": [{"delta": {"content": 7}}]}),
        events("[DONE]"),
    ],
)
async def test_a_broken_stream_is_no_answer(caller, server, broken):
    server.queue(broken, "whole")
    assert (await caller()(MODEL)).text == "whole"


async def test_odd_but_whole_streams_are_answers(caller, server):
    server.queue(events({"choices": None}, text("\ud83d"), "", text("\ude00"), text("!", "stop")))
    assert (await caller()(MODEL)).text == "\U0001f600!"


async def test_a_stream_has_the_size_limit_too(caller, server):
    call = caller(model_reply_limit=20_000)
    server.queue(events(*[text("word")] * 1000))
    with pytest.raises(ModelFailed, match="RUNWRIGHT_MODEL_REPLY_LIMIT"):
        await call(MODEL)


def error(status, message, **metadata):
    return Answer(status=status, body={"error": {"message": message, "metadata": metadata}})


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (
            error(
                400, "Provider returned error", provider_name="G", raw='{"error":{"message":"X"}}'
            ),
            "error 400: Provider returned error (G: X). Name another model.",
        ),
        (error(403, "Flagged", reasons=["a", "b"]), "Flagged (a, b). Check the key's permissions"),
        (Answer.error(429, "Slow down"), "error 429: Slow down. Wait a little"),
        (Answer(refusal="I won't."), "it refused: I won't. Reword the task"),
        (
            Answer(status=502, body="<html><head><title>502 Bad Gateway</title></head></html>"),
            "error 502: 502 Bad Gateway. Try again later",
        ),
        (Answer(status=503), "error 503: Service Unavailable. Try again later"),
    ],
)
async def test_an_error_names_its_cause_and_a_fix_once(caller, server, answer, said):
    server.script = lambda request: answer
    with pytest.raises(ModelFailed) as caught:
        await caller()(MODEL, "echo/quick")
    assert str(caught.value).startswith(f"{MODEL}, echo/quick: ")
    assert str(caught.value).count(said) == 1
    assert len(server.requests) == (6 if answer.status in (429, 502, 503) else 2)


async def test_a_hang_and_an_unreachable_server_name_a_fix(caller, server):
    server.script = lambda request: Answer.hang()
    with pytest.raises(ModelFailed, match=r"silent for 1 s.*IDLE_TIMEOUT.*NODE_TIMEOUT_SECONDS"):
        await caller(node_timeout_seconds=3)(MODEL, "echo/quick")
    with pytest.raises(Unavailable, match="Check that the server is running"):
        await caller(openrouter_base_url=f"http://127.0.0.1:{free_port()}/v1")(MODEL)
