"""Reads from Ollama's own API what its OpenAI-compatible routes leave out."""

import asyncio
import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from runwright.json_values import JsonObject
from runwright.models.chat import ContextExceeded, Message
from runwright.models.faults import Fault
from runwright.models.provider import Provider


async def with_details(provider: Provider, entries: list[Any]) -> list[Any]:
    """Adds each model's abilities and largest context, if the list is Ollama's."""
    if not (provider.url.endswith("/v1") and entries and all(map(_looks_like_ollama, entries))):
        return entries
    return list(await asyncio.gather(*(_with_details(provider, entry) for entry in entries)))


async def loaded_context(provider: Provider, model: str) -> int | None:
    """Returns the context size that Ollama has loaded a model with, loading it if need be.

    Ollama chooses that size as it loads the model, often far below what the model can take.
    """
    with contextlib.suppress(Fault, LookupError, TypeError, ValueError):
        if not (size := await _running_context(provider, model)):
            await provider.request("POST", "/../api/generate", json={"model": model})
        return size or await _running_context(provider, model)
    return None


async def check_fit(
    provider: Provider, model: str, messages: list[Message], tools: Sequence[Any], context: int
) -> None:
    """Raises if the prompt is longer than the context.

    The compatible route would drop messages or cut the prompt in silence, and only Ollama's own
    route can be told not to. Ollama keeps what it has read here for the call that follows.
    """
    body = {"model": model, "messages": [*map(_in_own_format, messages)], "tools": tools}
    options = {"truncate": False, "stream": False, "options": {"num_predict": 1}}
    try:
        reply = await provider.request("POST", "/../api/chat", content=json.dumps(body | options))
        # An older Ollama ignores `truncate`, and fills the context.
        if reply.get("prompt_eval_count", 0) < context:
            return
    except Fault as fault:
        if fault.kind is not ContextExceeded:
            raise
    raise Fault(
        f"the prompt doesn't fit the context of {context:,} tokens that Ollama gives this model",
        "Start Ollama with a larger OLLAMA_CONTEXT_LENGTH, or shorten the task.",
        kind=ContextExceeded,
    )


def _in_own_format(message: Message) -> Message:
    """Converts a message for Ollama's own API, which has `thinking` and parsed arguments."""
    functions = (call["function"] for call in message.get("tool_calls") or [])
    calls = [
        {"function": each | {"arguments": json.loads(each["arguments"])}} for each in functions
    ]
    return message | {"tool_calls": calls, "thinking": message.get("reasoning")}


def _looks_like_ollama(entry: Any) -> bool:
    return isinstance(entry, dict) and ":" in str(entry.get("id")) and "pricing" not in entry


async def _with_details(provider: Provider, entry: JsonObject) -> JsonObject:
    with contextlib.suppress(Fault, LookupError, TypeError):
        shown = await provider.request("POST", "/../api/show", json={"model": entry["id"]})
        able, facts = shown["capabilities"], shown.get("model_info") or {}
        chosen = re.search(r"^num_ctx +(\d+)", shown.get("parameters") or "", re.MULTILINE)
        largest = next((facts[name] for name in facts if name.endswith(".context_length")), None)
        return entry | {
            "ollama": True,
            "mode": "chat" if "completion" in able else "embedding",
            "context_length": int(chosen[1]) if chosen else largest,
            "supported_parameters": ["temperature", "stop", *(["tools"] * ("tools" in able))],
            "reasoning": {} if "thinking" in able else None,
        }
    return entry


async def _running_context(provider: Provider, model: str) -> int | None:
    running = (await provider.request("GET", "/../api/ps"))["models"]
    return next((int(each["context_length"]) for each in running if each["name"] == model), None)
