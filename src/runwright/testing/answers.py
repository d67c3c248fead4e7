"""What the scripted model server is asked, and what it can be told to answer."""

import json
import threading
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Self

from runwright.json_values import JsonObject


@dataclass
class ChatRequest:
    """A request that the server received."""

    body: JsonObject
    headers: dict[str, str]
    """The headers, by lower-case name."""
    size: int
    """The body's size in bytes."""
    received_at: float
    """The time of arrival, by `time.monotonic`."""
    cost_usd: float = 0
    aborted: bool = False
    """Whether the client hung up before the end of the answer."""
    refused: str | None = None
    """Why the server refused the request, without asking the script."""

    @property
    def model(self) -> str:
        return str(self.body.get("model"))

    @property
    def messages(self) -> list[JsonObject]:
        return list(self.body.get("messages", []))

    @property
    def text(self) -> str:
        """The content of all messages."""
        return "\n".join(str(message.get("content") or "") for message in self.messages)

    @property
    def max_tokens(self) -> int | None:
        limit = self.body.get("max_completion_tokens") or self.body.get("max_tokens")
        return int(limit) if limit else None


@dataclass(frozen=True)
class Answer:
    """One reply, streamed if the request asks for that.

    It is billed as the request arrives. Only a strict server bills less for an aborted stream.
    """

    text: str | None = None
    tool_calls: list[tuple[str, JsonObject | str]] = field(default_factory=list)
    """Names and arguments. Arguments given as a string are sent as they are."""
    delay: float = 0
    gate: threading.Event | None = None
    """The reply is held back until this is set."""
    completion_tokens: int | None = None
    """Unset: a token for four characters. Past the request's limit, the reply is cut off."""
    report_cost: bool = True
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    body: JsonObject | str | None = None
    """A body to send in place of a completion."""
    drop: bool = False
    """Whether to close the connection with no reply."""
    rest: str = ""
    """More text. `delay`, `gate` and `drop` then take effect between `text` and this."""
    reasoning_tokens: int | None = None
    """Thinking, which counts against the limit. Unset: by effort if strict, else none."""
    refusal: str | None = None
    byok: bool = False
    """Whether to bill the user's own key at the model's host, with a fee on top."""

    @classmethod
    def call(cls, name: str, /, **arguments: Any) -> Self:
        """Returns an answer that makes one native tool call."""
        return cls(tool_calls=[(name, arguments)])

    @classmethod
    def error(
        cls, status: int, message: str = "scripted", retry_after: float | None = None
    ) -> Self:
        """Returns an HTTP error, which isn't billed."""
        headers = {} if retry_after is None else {"Retry-After": f"{retry_after:g}"}
        return cls(status=status, headers=headers, body=_error(status, message))

    @classmethod
    def error_in_200(cls, code: int = 502, message: str = "scripted") -> Self:
        """Returns an error that comes inside an HTTP 200, which isn't billed."""
        return cls(body=_error(code, message))

    @classmethod
    def no_choices(cls) -> Self:
        return cls(body={"choices": []})

    @classmethod
    def hang(cls) -> Self:
        """Returns an answer that is held back until the client gives up."""
        return cls("too late", gate=threading.Event())

    def message(self, number: int) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": self.text}
        if self.rest:
            message["content"] = (self.text or "") + self.rest
        if self.refusal:
            message["refusal"] = self.refusal
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": f"call_{number}_{index}",
                    "type": "function",
                    "function": {
                        "name": name,
                        "arguments": given if isinstance(given, str) else json.dumps(given),
                    },
                }
                for index, (name, given) in enumerate(self.tool_calls)
            ]
        return message


def listed_model(
    id: str,
    prompt: float = 1,
    completion: float = 3,
    *,
    rating: float | None = None,
    context: int | None = 200_000,
    tools: bool = True,
    reasoning: JsonObject | None = None,
) -> JsonObject:
    """Builds a catalogue entry in OpenRouter's format. Prices are USD per million tokens."""
    prices = {"prompt": prompt, "completion": completion}
    entry: JsonObject = {
        "id": id,
        "context_length": context,
        "pricing": {name: f"{Decimal(str(usd)).scaleb(-6):f}" for name, usd in prices.items()},
        "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
        "supported_parameters": [
            "max_tokens",
            "stop",
            "temperature",
            *(["tools"] if tools else []),
        ],
        "top_provider": {"max_completion_tokens": None},
        "expiration_date": None,
    }
    if reasoning is not None:
        entry["reasoning"] = reasoning
    if rating is not None:
        indices = {f"{name}_index": rating for name in ("intelligence", "coding", "agentic")}
        entry["benchmarks"] = {"artificial_analysis": indices}
    return entry


def _error(code: int, message: str) -> JsonObject:
    return {"error": {"code": code, "message": message}}
