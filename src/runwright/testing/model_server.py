"""A scripted OpenAI-compatible server on loopback, with OpenRouter's catalogue and costs."""

import contextlib
import itertools
import json
import math
import re
import selectors
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from runwright.json_values import JsonObject
from runwright.testing import completions
from runwright.testing.answers import Answer, ChatRequest, listed_model
from runwright.testing.strict import refusals, thinking_tokens

POLL_SECONDS = 0.01
ROUTING_VARIANT = re.compile(r":(nitro|floor|exacto)$")

DEFAULT_MODELS = (
    listed_model("acme/large", 3, 15, rating=70),
    listed_model("bolt/large", 2.5, 10, rating=65),
    listed_model("cora/medium", 1.5, 4, rating=55),
    listed_model("acme/small", 0.1, 0.4, rating=35),
    listed_model("dune/small", 0.2, 0.6, rating=30),
    listed_model("echo/frontier", 15, 75, rating=80),
)


@dataclass
class _Exchange:
    request: ChatRequest
    answer: Answer
    pricing: JsonObject
    completion: JsonObject | None = None
    """None if the answer is an HTTP error."""


class ModelServer:
    """A model server that runs inside `with`. It gives queued answers first, then `script`'s.

    `script` is called on the request's own thread. With none, a reply is "Answer from MODEL".
    A `strict` server refuses what real providers refuse. Its reasoning models think before they
    answer, an aborted stream is billed for what was sent, and `/generation` has each call's cost.
    """

    strict = False
    """The default for new servers."""

    api_key = "sk-or-scripted-0123456789"

    def __init__(
        self,
        script: Callable[[ChatRequest], Answer | str] | None = None,
        *,
        models: Sequence[JsonObject] = DEFAULT_MODELS,
        page_size: int | None = None,
        strict: bool | None = None,
    ) -> None:
        self.strict = self.strict if strict is None else strict
        self.script = script or (lambda request: f"Answer from {request.model}")
        self.models = list(models)
        self.page_size = page_size
        self.requests: list[ChatRequest] = []
        self.list_answer: Answer | None = None
        """An error or a body to send in place of the list of models."""
        self.records: dict[str, JsonObject] = {}
        """What `/generation` answers, by id."""
        self._numbers = itertools.count(1)
        self._written: defaultdict[str, list[JsonObject]] = defaultdict(list)
        self._queued: deque[tuple[str | None, Answer | str]] = deque()
        self._lock = threading.Lock()
        self._http = _ChatServer(self)
        self.url = f"http://127.0.0.1:{self._http.server_port}/api/v1"

    @property
    def settings(self) -> JsonObject:
        """Keywords for `Runwright(...)` that point it here."""
        return {"openrouter_base_url": self.url, "openrouter_api_key": self.api_key}

    @property
    def env(self) -> dict[str, str]:
        """The variables that point a runwright process here."""
        return {name.upper(): value for name, value in self.settings.items()}

    @property
    def bill(self) -> float:
        """The cost in USD of all requests so far."""
        return math.fsum(request.cost_usd for request in self.requests)

    def queue(self, *answers: Answer | str, model: str | None = None) -> None:
        """Queues answers for the next requests, or with `model` for the next to that model."""
        with self._lock:
            self._queued.extend((model, answer) for answer in answers)

    def __enter__(self) -> Self:
        threading.Thread(target=self._http.serve_forever, args=[POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self._http.closing = True
        self._http.shutdown()
        self._http.server_close()

    def _page(self, offset: int) -> JsonObject:
        end = offset + (self.page_size or len(self.models))
        following = f"{self.url}/models?offset={end}" if end < len(self.models) else None
        page = {"data": self.models[offset:end], "links": {"next": following}}
        return page | {"total_count": len(self.models)}

    def _begin(self, request: ChatRequest) -> _Exchange:
        """Records a request, and decides and bills its answer."""
        with self._lock:
            self.requests.append(request)
            number = next(self._numbers)
        ids = (request.model, ROUTING_VARIANT.sub("", request.model))
        entry = next((model for id in ids for model in self.models if model["id"] == id), {})
        if refusal := self._refusal(request, entry):
            request.refused = refusal[1]
            return _Exchange(request, Answer.error(*refusal), {})
        exchange = _Exchange(request, answer := self._scripted(request), entry.get("pricing") or {})
        if answer.status == 200:
            thinking = answer.reasoning_tokens
            if thinking is None:
                thinking = thinking_tokens(request, entry) if self.strict else 0
            exchange.completion = completions.complete(
                request, answer, exchange.pricing, number, thinking
            )
            self._written[request.model].append(exchange.completion["choices"][0]["message"])
            if _ends_in_an_error(answer.body):
                request.cost_usd = 0
        return exchange

    def _refusal(self, request: ChatRequest, entry: JsonObject) -> tuple[int, str] | None:
        if request.headers.get("authorization", "Bearer").split()[1:] not in ([], [self.api_key]):
            return 401, "Invalid API key"
        if not entry:
            return 400, f"{request.model} is not a valid model ID"
        written = self._written[request.model]
        return next(refusals(request, entry, written), None) if self.strict else None

    def _record(self, exchange: _Exchange, tokens_sent: int | None = None) -> None:
        """Stores a call's cost for `/generation`. An aborted stream pays for `tokens_sent`."""
        request, completion = exchange.request, exchange.completion
        if not (self.strict and completion and exchange.pricing):
            return
        used = completion["usage"]
        if tokens_sent is not None:
            used = completions.usage(request, exchange.answer, exchange.pricing, tokens_sent)
        at_host = (used.get("cost_details") or {}).get("upstream_inference_cost")
        self.records[completion["id"]] = {
            "id": completion["id"],
            "cancelled": tokens_sent is not None,
            "total_cost": used["cost"] if exchange.answer.byok else request.cost_usd,
            "is_byok": exchange.answer.byok,
            "upstream_inference_cost": at_host,
            "native_tokens_prompt": used["prompt_tokens"],
            "native_tokens_completion": used["completion_tokens"],
        }

    def _scripted(self, request: ChatRequest) -> Answer:
        with self._lock:
            found = next((each for each in self._queued if each[0] in (None, request.model)), None)
            if found:
                self._queued.remove(found)
        answer = found[1] if found else self.script(request)
        return Answer(answer) if isinstance(answer, str) else answer


def _ends_in_an_error(body: object) -> bool:
    if not isinstance(body, dict):
        return False
    reasons = [choice.get("finish_reason") for choice in body.get("choices") or []]
    return "error" in body or "error" in reasons


def _event(chunk: JsonObject) -> str:
    return f"data: {json.dumps(chunk)}"


class _ChatServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, owner: ModelServer) -> None:
        super().__init__(("127.0.0.1", 0), _ChatHandler)
        self.owner = owner
        self.closing = False


class _ChatHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    server: _ChatServer

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def finish(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_GET(self) -> None:
        url, owner = urlsplit(self.path), self.server.owner
        query = dict(parse_qsl(url.query))
        if url.path.endswith("/models") and (answer := owner.list_answer):
            self._send(answer, answer.body or "")
        elif url.path.endswith("/models"):
            self._send(Answer(), owner._page(int(query.get("offset", 0))))
        elif url.path.endswith("/generation") and (record := owner.records.get(query["id"])):
            self._send(Answer(), {"data": record})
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
        exchange = self.server.owner._begin(request)
        answer, completion = exchange.answer, exchange.completion
        if completion and answer.body is None and request.body.get("stream"):
            self._stream(exchange, completion)
            return
        self.server.owner._record(exchange)
        request.aborted = not self._hold_back(answer)
        if answer.drop or request.aborted:
            self.close_connection = True
        else:
            self._send(answer, completion or "" if answer.body is None else answer.body)

    def _stream(self, exchange: _Exchange, completion: JsonObject) -> None:
        request, answer = exchange.request, exchange.answer
        first_text = (answer.text or "") if answer.rest else ""
        before, after = completions.chunks(completion, len(first_text))
        self.send_response(200)
        own = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        for name, value in (own | {"X-Generation-Id": completion["id"]} | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self._send_events([": PROCESSING", *(_event(chunk) for chunk in before if answer.rest)])
        if answer.delay or answer.gate or answer.drop:
            self.wfile.flush()
            left = not self._hold_back(answer)
            if left or answer.drop:
                sent = completions.count_tokens(first_text) if left else None
                self.server.owner._record(exchange, sent)
                request.aborted, self.close_connection = left, True
                return
        self.server.owner._record(exchange)
        self._send_events([*map(_event, after if answer.rest else before + after), "data: [DONE]"])
        self.wfile.write(b"0\r\n\r\n")

    def _send_events(self, events: list[str]) -> None:
        content = "".join(f"{event}\n\n" for event in events).encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))

    def _hold_back(self, answer: Answer) -> bool:
        """Waits for the answer's delay and gate. Returns False if the client hung up meanwhile."""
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

    def _send(self, answer: Answer, body: JsonObject | str) -> None:
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(answer.status)
        own = {"Content-Type": "application/json", "Content-Length": str(len(content))}
        for name, value in (own | answer.headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)
