"""Turns a scripted answer into a completion, its bill, and the chunks of its stream."""

import json
import math
import time
from collections.abc import Iterator

from runwright.json_values import JsonObject
from runwright.testing.answers import Answer, ChatRequest

CHARACTERS_PER_TOKEN = 4
BYOK_FEE = 0.05
PIECES = 3


def count_tokens(text: str) -> int:
    return math.ceil(len(text) / CHARACTERS_PER_TOKEN)


def prompt_tokens(request: ChatRequest) -> int:
    return count_tokens(
        json.dumps([request.messages, request.body.get("tools")], ensure_ascii=False)
    )


def usage(request: ChatRequest, answer: Answer, pricing: JsonObject, tokens: int) -> JsonObject:
    """Bills the request for `tokens` of output, and returns the completion's `usage`."""
    counts = {"prompt": prompt_tokens(request), "completion": tokens, "request": 1}
    parts = {name: float(pricing.get(name, 0)) * count for name, count in counts.items()}
    at_host = sum(parts.values())
    cost = at_host * BYOK_FEE if answer.byok else at_host
    request.cost_usd = cost + at_host * answer.byok
    used: JsonObject = {
        "prompt_tokens": counts["prompt"],
        "completion_tokens": tokens,
        "total_tokens": counts["prompt"] + tokens,
        "cost": None,
    }
    if answer.report_cost and pricing:
        details = {
            "upstream_inference_cost": at_host,
            "upstream_inference_prompt_cost": parts["prompt"],
            "upstream_inference_completions_cost": parts["completion"],
        }
        used |= {"cost": cost, "cost_details": details, "is_byok": answer.byok}
    return used


def complete(
    request: ChatRequest, answer: Answer, pricing: JsonObject, number: int, thinking: int
) -> JsonObject:
    """Builds the completion for an answer. `thinking` tokens come before the answer."""
    message = answer.message(number)
    written = (message["content"] or "") + json.dumps(answer.tool_calls or None)[4:]
    wanted = thinking + (answer.completion_tokens or count_tokens(written))
    tokens = min(wanted, request.max_tokens or wanted)
    if tokens <= thinking and tokens < wanted:
        message = {"role": "assistant", "content": None}
    elif tokens < wanted and message["content"]:
        message["content"] = message["content"][: (tokens - thinking) * CHARACTERS_PER_TOKEN]
    if thinking:
        thought = f"Thought {number} of {request.model}."
        signed = {"text": thought, "signature": f"signed:{request.model}", "index": 0}
        message["reasoning"] = thought
        message["reasoning_details"] = [{"type": "reasoning.text", **signed}]
    reason = "length" if tokens < wanted else "tool_calls" if answer.tool_calls else "stop"
    return {
        "id": f"gen-{number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "system_fingerprint": "scripted",
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": usage(request, answer, pricing, tokens),
    }


def chunks(completion: JsonObject, pause_at: int) -> tuple[list[JsonObject], list[JsonObject]]:
    """Splits a completion into chunks: those up to character `pause_at`, and the rest."""
    (choice,) = completion["choices"]
    message, frame = choice["message"], completion | {"object": "chat.completion.chunk"}
    used, text = frame.pop("usage"), message["content"] or ""

    def chunk(delta: JsonObject, reason: str | None = None) -> JsonObject:
        return frame | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    before = [{"role": "assistant"}, *_reasoning_deltas(message)]
    before += ({"content": piece} for piece in _pieces(text[:pause_at]))
    after: list[JsonObject] = [{"content": piece} for piece in _pieces(text[pause_at:])]
    after += [{"refusal": piece} for piece in _pieces(message.get("refusal", ""))]
    after += _call_deltas(message)
    ending = [chunk({}, choice["finish_reason"]), frame | {"choices": [], "usage": used}]
    return list(map(chunk, before)), [*map(chunk, after), *ending]


def _reasoning_deltas(message: JsonObject) -> Iterator[JsonObject]:
    for block in message.get("reasoning_details", []):
        kind = {"type": block["type"], "index": block["index"]}
        for piece in _pieces(block["text"]):
            yield {"reasoning": piece, "reasoning_details": [kind | {"text": piece}]}
        yield {"reasoning_details": [kind | {"signature": block["signature"]}]}


def _call_deltas(message: JsonObject) -> Iterator[JsonObject]:
    for index, call in enumerate(message.get("tool_calls", [])):
        function = call["function"]
        yield {"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]}
        for piece in _pieces(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _pieces(text: str) -> list[str]:
    size = math.ceil(len(text) / PIECES) or 1
    return [text[at : at + size] for at in range(0, len(text), size)]
