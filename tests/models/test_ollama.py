"""Ollama, on a stand-in with the replies of version 0.24."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from runwright.models.chat import ContextExceeded
from runwright.models.picker import Needs

pytestmark = pytest.mark.anyio

LOADED_CONTEXT = 4096
ABILITIES = {"a-vectors:latest": ["embedding"], "smol:latest": ["completion"]}


class Ollama(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        answer = self.answer(body, self.server.loaded)
        self.send_response(400 if "error" in answer else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def answer(self, body, loaded):
        match self.path:
            case "/v1/models":
                return {"data": [{"id": id, "owned_by": "library"} for id in ABILITIES]}
            case "/api/show":
                facts = {"llama.context_length": 131_072}
                return {"capabilities": ABILITIES[body["model"]], "model_info": facts}
            case "/api/generate":
                loaded.append({"name": body["model"], "context_length": LOADED_CONTEXT})
                return {"done": True}
            case "/api/ps":
                return {"models": loaded}
        tokens = sum(len((each["content"] or "").split()) for each in body["messages"])
        read = min(LOADED_CONTEXT, tokens)
        if self.path == "/api/chat":
            calls = [call for each in body["messages"] for call in each.get("tool_calls", [])]
            if any(isinstance(call["function"]["arguments"], str) for call in calls):
                return {"error": "json: cannot unmarshal string"}
            if tokens > read and body.get("truncate") is False and not self.server.is_old:
                return {"error": "the input length exceeds the context length"}
            return {"prompt_eval_count": read}
        self.server.chats.append(body)
        usage = {"prompt_tokens": read, "completion_tokens": 1}
        return {"choices": [{"message": {"content": "fine"}}], "usage": usage}

    def log_message(self, *_arguments):
        pass


@pytest.fixture
def ollama():
    with ThreadingHTTPServer(("127.0.0.1", 0), Ollama) as server:
        server.loaded, server.chats, server.is_old = [], [], False
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def call(caller, ollama):
    return caller(openrouter_base_url=f"http://127.0.0.1:{ollama.server_port}/v1")


async def test_only_chat_models_are_offered_and_with_what_they_can_do(call, ollama):
    assert [pick.model for pick in await call.app.models.pick(Needs("t"), 5)] == ["smol:latest"]
    assert not (await call.app.models.catalogue.get("smol")).supports_tools and not ollama.loaded
    assert await call.app.models.catalogue.context_tokens("smol") == LOADED_CONTEXT
    await call("smol", reasoning_effort="high")
    assert "reasoning_effort" not in ollama.chats[0] and ollama.chats[0]["max_tokens"] < 4096


async def test_a_prompt_is_sent_only_if_ollama_would_read_all_of_it(call, ollama):
    looking = {"id": "a", "function": {"name": "look", "arguments": '{"at": 1}'}}
    turn = [
        {"role": "user", "content": "a " * 1000},
        {"role": "assistant", "content": None, "tool_calls": [looking]},
        {"role": "tool", "tool_call_id": "a", "content": "lengthier " * 2000},
    ]
    for ollama.is_old in (False, True):
        for messages in ([{"role": "user", "content": "a " * 5000}], turn * 2):
            with pytest.raises(ContextExceeded, match="OLLAMA_CONTEXT_LENGTH"):
                await call("smol", messages=messages)
    assert ollama.chats == []
    assert (await call("smol", messages=turn)).text == "fine"
