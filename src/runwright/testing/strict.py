"""Finds what real providers refuse: OpenRouter for a model with prices, and otherwise OpenAI."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from runwright.json_values import JsonObject
from runwright.testing.answers import ChatRequest
from runwright.testing.completions import prompt_tokens

Refusal = tuple[int, str]

COMMON_MEMBERS = {
    *("model", "messages", "max_tokens", "max_completion_tokens", "stream", "stream_options"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort"),
    *("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty", "user"),
    *("logprobs", "top_logprobs", "logit_bias", "metadata", "service_tier", "prompt_cache_key"),
}
OPENROUTER_MEMBERS = {
    *("provider", "models", "plugins", "reasoning", "cache_control", "session_id", "usage"),
    *("top_k", "top_a", "min_p", "repetition_penalty"),
}
MESSAGE_MEMBERS = {"role", "content", "name", "tool_calls", "tool_call_id", "refusal"}
REASONING_MEMBERS = {"reasoning", "reasoning_details"}
OPENAI_REASONING_MODEL = re.compile(r"o\d|gpt-5")
MIN_OUTPUT_TOKENS = 16
THINKING_TOKENS = {"none": 0, "minimal": 200, "low": 800, "medium": 3000, "high": 6000}
MOST_THINKING_TOKENS = 12_000


def thinking_tokens(request: ChatRequest, entry: JsonObject) -> int:
    """Returns how many tokens a listed model thinks for, at the request's effort."""
    if (listed := entry.get("reasoning")) is None:
        return 0
    is_on = listed.get("mandatory") or listed.get("default_enabled")
    effort = _effort(request) or (listed.get("default_effort", "medium") if is_on else "none")
    return THINKING_TOKENS.get(effort, MOST_THINKING_TOKENS)


def refusals(
    request: ChatRequest, entry: JsonObject, written: Sequence[JsonObject]
) -> Iterator[Refusal]:
    """Yields each reason to refuse a request. `written` is the model's past messages."""
    if request.model.endswith(":batch"):
        yield 404, "This model is only available through the Batch API."
    yield from _members(request, is_openrouter="pricing" in entry)
    yield from _abilities(request, entry)
    yield from _tool_calls(request.messages)
    for message in request.messages:
        yield from _reasoning(message, request.model, written)


def _effort(request: ChatRequest) -> Any:
    return request.body.get("reasoning", {}).get("effort") or request.body.get("reasoning_effort")


def _members(request: ChatRequest, is_openrouter: bool) -> Iterator[Refusal]:
    body = request.body
    for name in body.keys() - COMMON_MEMBERS - (OPENROUTER_MEMBERS if is_openrouter else set()):
        yield 400, f"Unrecognized request argument supplied: {name}"
    for message in request.messages:
        for name in message.keys() - MESSAGE_MEMBERS - REASONING_MEMBERS:
            yield 400, f"Unknown parameter in a message: {name}"
        if message.get("content") is None and not message.get("tool_calls"):
            yield 400, "A message must have content or tool_calls."
    if "stream_options" in body and not body.get("stream"):
        yield 400, "The 'stream_options' parameter is only allowed when 'stream' is enabled."
    if "tool_choice" in body and not body.get("tools"):
        yield 400, "'tool_choice' is only allowed when 'tools' are specified."
    if not is_openrouter and OPENAI_REASONING_MODEL.match(request.model):
        instead = {"max_tokens": " Use 'max_completion_tokens' instead."}
        for name in ("max_tokens", "temperature", "stop"):
            if name in body:
                unsupported = f"Unsupported parameter: '{name}' is not supported with this model."
                yield 400, unsupported + instead.get(name, "")


def _abilities(request: ChatRequest, entry: JsonObject) -> Iterator[Refusal]:
    if request.body.get("tools") and "tools" not in entry.get("supported_parameters", ["tools"]):
        yield 404, "No endpoints found that support tool use."
    if _effort(request) == "none" and (entry.get("reasoning") or {}).get("mandatory"):
        yield 400, "Reasoning is mandatory for this endpoint and cannot be disabled."
    if (request.max_tokens or MIN_OUTPUT_TOKENS) < MIN_OUTPUT_TOKENS:
        yield 400, f"The output limit must be at least {MIN_OUTPUT_TOKENS}."
    needed, context = (
        prompt_tokens(request) + (request.max_tokens or 0),
        entry.get("context_length"),
    )
    if context and needed > context:
        yield 400, f"This endpoint's maximum context length is {context} tokens, not {needed}."
    for name, most in request.body.get("provider", {}).get("max_price", {}).items():
        if float(most) < round(float(entry["pricing"].get(name, 0)) * 1e6, 12):
            yield 404, "No endpoints found that satisfy the max price for this request."


def _tool_calls(messages: Sequence[JsonObject]) -> Iterator[Refusal]:
    seen: set[str] = set()
    unanswered: set[str] = set()
    for message in [*messages, {"role": "the end"}]:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in unanswered:
                yield 400, "A tool message must answer a preceding message with 'tool_calls'."
            unanswered.discard(message.get("tool_call_id", ""))
            continue
        if unanswered:
            yield 400, f"These tool calls have no tool message: {', '.join(sorted(unanswered))}"
        for call in message.get("tool_calls") or []:
            if call["id"] in seen:
                yield 400, f"Tool call ids must be unique: {call['id']}"
            if not isinstance(_arguments(call), dict):
                yield 400, "A tool call's arguments must be a JSON object."
            seen.add(call["id"])
            unanswered.add(call["id"])


def _reasoning(message: JsonObject, model: str, written: Sequence[JsonObject]) -> Iterator[Refusal]:
    details = message.get("reasoning_details")
    if any(block.get("signature") != f"signed:{model}" for block in details or []):
        yield 400, "Invalid signature in a reasoning block."
    # A call is known by what it asks for, so that a new id doesn't hide it.
    calls = _calls(message)
    originals = [each for each in written if calls and _calls(each) == calls]
    if originals and all("reasoning_details" in each for each in originals):
        ids = [call["id"] for call in message["tool_calls"]]
        if not any(
            each["reasoning_details"] == details and [c["id"] for c in each["tool_calls"]] == ids
            for each in originals
        ):
            yield 400, "Tool calls must come back with their own ids and reasoning_details."


def _calls(message: JsonObject) -> list[tuple[str, object]]:
    return [
        (call["function"]["name"], _arguments(call)) for call in message.get("tool_calls") or []
    ]


def _arguments(call: JsonObject) -> object:
    try:
        return json.loads(call["function"]["arguments"])
    except (TypeError, ValueError, RecursionError):
        return None
