"""Writes a chat completion request for one model."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Sequence, Set
from decimal import Decimal

from runwright.json_values import JsonObject
from runwright.models.catalogue import ModelInfo
from runwright.models.chat import Message, Prompt
from runwright.models.faults import Fault
from runwright.settings.models import Effort

PORTABLE_ID_LENGTH = 9  # Mistral takes nine letters and digits, and so does everyone else.

# Members that a call can do without, and how servers that name no `param` word their refusal.
REFUSALS = {
    "max_tokens": r"max_completion_tokens|(?i:unsupported|unknown|unrecognized).{0,40}max_tokens",
    "stream_options": r"stream_options",
    "stream": r"verified to stream|['`\"]stream['`\"]|streaming is not supported",
    "temperature": r"temperature",
    "stop": r"['`\"]stop['`\"]|(argument|parameter|supplied):? stop\b",
    "reasoning_effort": r"reasoning.effort|support thinking|reasoning value",
}


def request_body(
    model: ModelInfo, prompt: Prompt, max_tokens: int, effort: Effort | None, refused: Set[str]
) -> JsonObject:
    """Builds a request's JSON, without the members and efforts in `refused`."""
    body: JsonObject = {
        "model": model.id,
        "messages": history_for(model.id, prompt.messages),
        # The older name comes first: Ollama ignores the newer, and would have no limit.
        "max_completion_tokens" if "max_tokens" in refused else "max_tokens": max_tokens,
        "tools": prompt.tools or None,
        "tool_choice": prompt.tool_choice,
    }
    for name, value in {"temperature": prompt.temperature, "stop": prompt.stop or None}.items():
        if model.parameters is None or name in model.parameters:
            body[name] = value
    if "stream" not in refused:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if model.price_is_listed and model.highest_price:
        prices = model.highest_price.model_dump(exclude={"request"})
        body["provider"] = {
            "max_price": {name: f"{Decimal(str(usd)):f}" for name, usd in prices.items()}
        }
        body["max_completion_tokens"] = max_tokens
        body["reasoning"] = effort and {"effort": effort}
        if prompt.cache and model.maker == "anthropic":
            body["cache_control"] = {"type": "ephemeral"}
    else:
        body["reasoning_effort"] = None if f"reasoning_effort {effort}" in refused else effort
    return {name: value for name, value in body.items() if not (value is None or name in refused)}


def refused_member(body: JsonObject, fault: Fault) -> str | None:
    """Returns the member of `body` that the server refused, if the call can go without it."""
    if fault.status not in (400, 422) or fault.maybe_billed or fault.cause:
        return None
    worded = [name for name, words in REFUSALS.items() if re.search(words, fault.message)]
    named = [fault.param] if fault.param else worded
    return next((name for name in named if name in REFUSALS and name in body), None)


def history_for(model: str, messages: Sequence[Message]) -> list[Message]:
    """Returns a conversation as it is sent to `model`.

    The model gets its own messages back whole, and those of other models in a form that all
    providers take. A message's form depends only on the messages before it, so a cached prefix
    stays valid.
    """
    history = []
    used_ids: set[str] = set()
    unanswered: defaultdict[str, deque[str]] = defaultdict(deque)
    for message in messages:
        if message["role"] == "tool" and (ids := unanswered[message["tool_call_id"]]):
            message = message | {"tool_call_id": ids.popleft()}
        elif message["role"] == "assistant":
            own = message.get("model") == model
            calls = []
            for call in message.get("tool_calls") or []:
                id = call["id"]
                if not own or id in used_ids:  # Some servers give every call the same id.
                    seed = f"{len(used_ids)} {id}".encode()
                    id = hashlib.sha256(seed).hexdigest()[:PORTABLE_ID_LENGTH]
                used_ids.add(id)
                unanswered[call["id"]].append(id)
                valid = {"id": id, "type": "function", "function": _valid(call["function"])}
                calls.append(call | valid if own else valid)
            kept = [name for name in message if name != "model"] if own else ["role", "content"]
            message = {name: message.get(name) for name in kept}
            message |= {"tool_calls": calls} if calls else {}
        history.append(message)
    return history


def _valid(function: dict[str, str]) -> dict[str, str]:
    """Repairs a malformed tool call, which providers refuse even if their own model wrote it."""
    try:
        is_object = isinstance(json.loads(function["arguments"]), dict)
    except (ValueError, RecursionError):
        is_object = False
    return {
        "name": re.sub(r"[^A-Za-z0-9_-]", "_", function["name"])[:64] or "_",
        "arguments": function["arguments"] if is_object else "{}",
    }
