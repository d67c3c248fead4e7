"""A scripted OpenAI-compatible server on loopback, with OpenRouter's catalogue and costs."""

import contextlib
import json
import math
import selectors
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from runwright.testing.answers import Answer, ChatRequest, listed_model

CHARACTERS_PER_TOKEN = 4
POLL_SECONDS = 0.01

DEFAULT_MODELS = (
    listed_model("acme/large", 3, 15, rating=70),
    listed_model("bolt/large", 2.5, 10, rating=65),
    listed_model("cora/medium", 1.5, 4, rating=55),
    listed_model("acme/small", 0.1, 0.4, rating=35),
    listed_model("dune/small", 0.2, 0.6, rating=30),
    listed_model("echo/frontier", 15, 75, rating=80),
)


class ModelServer:
    """Use it with `with`. Queued answers come first, then those of `script`.

    `script` is called on the request's own thread. With none, a reply is "Answer from MODEL".
    """

    api_key = "sk-or-scripted-0123456789"

    def __init__(
        self,
        script: Callable[[ChatRequest], Answer | str] | None = None,
        *,
        models: Sequence[dict[str, Any]] = DEFAULT_MODELS,
        page_size: int | None = None,
    ) -> None:
        self.script = script or (lambda request: f"Answer from {request.model}")
        self.models = list(models)
        self.page_size = page_size
        self.requests: list[ChatRequest] = []
        self._queued: deque[tuple[str | None, Answer | str]] = deque()
        self._lock = threading.Lock()
        self._http = _Server(self)
        self.url = f"http://127.0.0.1:{self._http.server_port}/api/v1"

    @property
    def settings(self) -> dict[str, Any]:
        """Keywords for `Runwright(...)` that point it here."""
        return {"openrouter_base_url": self.url, "openrouter_api_key": self.api_key}

    @property
    def env(self) -> dict[str, str]:
        """The same, as variables."""
        return {name.upper(): value for name, value in self.settings.items()}

    @property
    def bill(self) -> float:
        """USD, for all requests so far."""
        return math.fsum(request.cost_usd for request in self.requests)

    def queue(self, *answers: Answer | str, model: str | None = None) -> None:
        """Answers for the next requests, in order; with `model`, for the next to that model."""
        with self._lock:
            self._queued.extend((model, answer) for answer in answers)

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=[POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._http.closing = True
        self._http.shutdown()
        self._http.server_close()

    def _page(self, offset: int) -> dict[str, Any]:
        end = offset + (self.page_size or len(self.models))
        following = f"{self.url}/models?offset={end}" if end < len(self.models) else None
        page = {"data": self.models[offset:end], "links": {"next": following}}
        return page | {"total_count": len(self.models)}

    def _answer(self, request: ChatRequest) -> tuple[Answer, dict[str, Any] | str]:
        with self._lock:
            self.requests.append(request)
            number = len(self.requests)
        entry = next((model for model in self.models if model["id"] == request.model), None)
        if request.headers.get("authorization", "Bearer").split()[1:] not in ([], [self.api_key]):
            answer = Answer.error(401, "Invalid API key")
        elif entry is None:
            answer = Answer.error(400, f"{request.model} is not a valid model ID")
        else:
            answer = self._scripted(request)
        if entry is None or answer.status != 200:
            return answer, answer.body or ""
        completion = _complete(request, answer, entry.get("pricing") or {}, number)
        return answer, completion if answer.body is None else answer.body

    def _scripted(self, request: ChatRequest) -> Answer:
        with self._lock:
            found = next((each for each in self._queued if each[0] in (None, request.model)), None)
            if found:
                self._queued.remove(found)
        answer = found[1] if found else self.script(request)
        return Answer(answer) if isinstance(answer, str) else answer


def _complete(
    request: ChatRequest, answer: Answer, pricing: dict[str, Any], number: int
) -> dict[str, Any]:
    """Builds the completion, and puts its cost on the request."""
    message = answer.message(number)
    written = (answer.text or "") + json.dumps(answer.tool_calls or None)[4:]
    wanted = answer.completion_tokens or math.ceil(len(written) / CHARACTERS_PER_TOKEN)
    tokens = min(wanted, request.max_tokens or wanted)
    if tokens < wanted and answer.text:
        message["content"] = answer.text[: tokens * CHARACTERS_PER_TOKEN]
    asked = json.dumps([request.messages, request.body.get("tools")], ensure_ascii=False)
    counts = {"prompt": math.ceil(len(asked) / CHARACTERS_PER_TOKEN), "completion": tokens}
    request.cost_usd = sum(
        float(pricing.get(name, 0)) * count for name, count in (counts | {"request": 1}).items()
    )
    reason = "length" if tokens < wanted else "tool_calls" if answer.tool_calls else "stop"
    return {
        "id": f"gen-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": counts["prompt"],
            "completion_tokens": tokens,
            "total_tokens": counts["prompt"] + tokens,
            "cost": request.cost_usd if answer.report_cost and pricing else None,
        },
    }


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, owner: ModelServer) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.owner = owner
        self.closing = False


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    server: _Server

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def finish(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        path, _, offset = self.path.partition("?offset=")
        if path.endswith("/models"):
            self._send(Answer(), self.server.owner._page(int(offset or 0)))
        else:
            self._send(Answer(status=404), "")

    def do_POST(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        content = self.rfile.read(size)
        if len(content) < size or not self.path.endswith("/chat/completions"):
            self._send(Answer(status=404), "")
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = ChatRequest(json.loads(content), headers, size, time.monotonic())
        answer, body = self.server.owner._answer(request)
        request.aborted = not self._hold_back(answer)
        if answer.drop or request.aborted:
            self.close_connection = True
        else:
            self._send(answer, body)

    def _hold_back(self, answer: Answer) -> bool:
        """False if the client hung up meanwhile."""
        due = time.monotonic() + answer.delay
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            while (left := due - time.monotonic()) > 0 or (
                answer.gate and not answer.gate.is_set()
            ):
                pause = min(left, POLL_SECONDS) if left > 0 else POLL_SECONDS
                if selector.select(pause) or self.server.closing:
                    return False
        return True

    def _send(self, answer: Answer, body: dict[str, Any] | str) -> None:
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(answer.status)
        own = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        for name, value in (own | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
