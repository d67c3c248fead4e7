"""Writes a chat completion request for one model."""

import hashlib
import json
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from runwright.models.catalogue import ModelInfo
from runwright.models.chat import Message, Prompt

PORTABLE_ID_LENGTH = 9  # Mistral takes nine letters and digits, and so does everyone else.


def request_body(model: ModelInfo, prompt: Prompt, max_tokens: int) -> bytes:
    body: dict[str, Any] = {
        "model": model.id,
        "messages": history_for(model.id, prompt.messages),
        "max_tokens": max_tokens,
        "tools": prompt.tools or None,
        "tool_choice": prompt.tool_choice,
    }
    for name, value in {"temperature": prompt.temperature, "stop": prompt.stop or None}.items():
        if model.parameters is None or name in model.parameters:
            body[name] = value
    if model.price_is_listed and model.highest_price:
        # Only OpenRouter lists prices, and other servers refuse these members.
        body["max_completion_tokens"] = max_tokens
        body["provider"] = {"max_price": model.highest_price.model_dump(exclude={"request"})}
        if prompt.cache and model.maker.lstrip("~") == "anthropic":
            body["cache_control"] = {"type": "ephemeral"}
    sent = {name: value for name, value in body.items() if value is not None}
    return json.dumps(sent, ensure_ascii=False).encode(errors="replace")


def history_for(model: str, messages: Sequence[Message]) -> list[Message]:
    """A model gets its own messages back whole, and those of others in a form that all take.

    A message's form depends only on those before it, so a cached prefix stays valid.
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
    """Providers refuse a history with a malformed call, even one that their model wrote."""
    try:
        is_object = isinstance(json.loads(function["arguments"]), dict)
    except (ValueError, RecursionError):
        is_object = False
    return {
        "name": re.sub(r"[^A-Za-z0-9_-]", "_", function["name"])[:64] or "_",
        "arguments": function["arguments"] if is_object else "{}",
    }
