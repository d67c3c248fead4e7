"""A model server that a test speaks for, in the APIs of Anthropic, OpenAI and Google.

Each request of a host's conversation waits until the test gives its reply. Requests that offer no
tools, such as those for a title, are answered at once.
"""

import contextlib
import json
import queue
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    text: str = ""
    tool: str = ""
    arguments: dict = field(default_factory=dict)
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex}")


class Turn:
    """One request. A subclass gives the `tools` on offer, the last `result`, and the `events`
    that stream a reply."""

    def __init__(self, body):
        self.body = body
        self.reply = queue.SimpleQueue()


def _texts(content):
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in content if "text" in block)


class Messages(Turn):
    def tools(self):
        return [each["name"] for each in self.body.get("tools", [])]

    def last_message(self):
        return [each for each in self.body["messages"] if each["role"] == "user"][-1]["content"]

    def result(self):
        last = self.last_message()
        results = [] if isinstance(last, str) else [b for b in last if b["type"] == "tool_result"]
        return _texts(results[-1]["content"] if results else last)

    def events(self, reply):
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": reply.id, "type": "message", "role": "assistant", "content": []}
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply.text}
        if reply.tool:
            block = {"type": "tool_use", "id": reply.id, "name": reply.tool, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
        stop = {"stop_reason": "tool_use" if reply.tool else "end_turn"}
        message |= {"model": self.body["model"], "usage": usage}
        return [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]


class Responses(Turn):
    def tools(self):
        offered = self.body.get("tools", [])
        return [
            f"{each['name']}.{inner['name']}" if "tools" in each else each.get("name", each["type"])
            for each in offered
            for inner in each.get("tools", [each])
        ]

    def result(self):
        outputs = [each for each in self.body["input"] if each["type"] == "function_call_output"]
        return _texts(outputs[-1]["output"])

    def events(self, reply):
        content = [{"type": "output_text", "text": reply.text}]
        item = {"type": "message", "id": reply.id, "role": "assistant", "content": content}
        if reply.tool:
            namespace, _, name = reply.tool.rpartition(".")
            item = {"type": "function_call", "call_id": reply.id, "name": name}
            item |= {"namespace": namespace or None, "arguments": json.dumps(reply.arguments)}
        return [
            {"type": "response.created", "response": {"id": reply.id}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": reply.id}},
        ]


class GenerateContent(Turn):
    def tools(self):
        groups = self.body.get("tools", [])
        return [each["name"] for group in groups for each in group.get("functionDeclarations", [])]

    def result(self):
        parts = [part for each in self.body["contents"] for part in each["parts"]]
        response = [each for each in parts if "functionResponse" in each][-1]["functionResponse"]
        return "\n".join(map(str, response["response"].values()))

    def events(self, reply):
        call = {"functionCall": {"name": reply.tool, "args": reply.arguments}}
        content = {"role": "model", "parts": [call if reply.tool else {"text": reply.text}]}
        return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]


class ChatCompletions(Turn):
    def tools(self):
        return [each["function"]["name"] for each in self.body.get("tools", [])]

    def result(self):
        return _texts([m for m in self.body["messages"] if m["role"] == "tool"][-1]["content"])

    def events(self, reply):
        function = {"name": reply.tool, "arguments": json.dumps(reply.arguments)}
        calls = [{"index": 0, "id": reply.id, "type": "function", "function": function}]
        delta = {"tool_calls": calls} if reply.tool else {"content": reply.text}
        end = "tool_calls" if reply.tool else "stop"
        return [{"id": reply.id, "choices": [{"index": 0, "delta": delta, "finish_reason": end}]}]


APIS = {
    "/messages": Messages,
    "/responses": Responses,
    ":streamGenerateContent": GenerateContent,
    "/chat/completions": ChatCompletions,
}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        path = self.path.partition("?")[0]
        api = next((api for end, api in APIS.items() if path.endswith(end)), None)
        if api is None:
            return self.send_error(404)
        turn, reply = api(body), Reply("Invoices")
        if turn.tools():
            self.server.turns.put(turn)
            reply = turn.reply.get()
        with contextlib.suppress(ConnectionError):  # The host may have been ended.
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in turn.events(reply):
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        return None

    def log_message(self, *_arguments):
        pass


@contextlib.contextmanager
def model_server():
    """Gives a server with its `url`, and the queue `turns` of requests that wait for a reply."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.turns, server.url = queue.SimpleQueue(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
