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
        content = json.dumps(self.answer(body, self.server.loaded)).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(content)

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
        self.server.chats.append(body)
        read = min(LOADED_CONTEXT, len(body["messages"][0]["content"].split()))
        usage = {"prompt_tokens": read, "completion_tokens": 1}
        return {"choices": [{"message": {"content": "fine"}}], "usage": usage}

    def log_message(self, *_arguments):
        pass


@pytest.fixture
def ollama():
    with ThreadingHTTPServer(("127.0.0.1", 0), Ollama) as server:
        server.loaded, server.chats = [], []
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


@pytest.mark.parametrize(("word", "sent"), [("word ", 0), ("a ", 1)])
async def test_a_prompt_that_would_be_cut_or_was_is_an_error(call, ollama, word, sent):
    with pytest.raises(ContextExceeded, match="OLLAMA_CONTEXT_LENGTH"):
        await call("smol", messages=[{"role": "user", "content": word * 5000}])
    assert len(ollama.chats) == sent
