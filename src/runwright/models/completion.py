"""Reads a chat completion."""

import json
import uuid
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from runwright.models.chat import Reply, ToolCall
from runwright.models.provider import Fault, fault_from, well_formed
from runwright.settings.models import MAX_USD

MAX_TOKEN_COUNT = 10**9


class Usage(BaseModel):
    prompt_tokens: int = Field(0, ge=0, le=MAX_TOKEN_COUNT)
    completion_tokens: int = Field(0, ge=0, le=MAX_TOKEN_COUNT)
    cost: float | None = Field(None, ge=0, le=MAX_USD)


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function
    extra_content: Any = None


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    reasoning_details: Any = None
    reasoning_content: Any = None
    thinking_blocks: Any = None


class _Choice(BaseModel):
    message: _Message = _Message()
    finish_reason: str | None = None
    error: Any = None


def read_usage(body: dict[str, Any]) -> Usage | None:
    """None unless it tells the cost. Servers that don't count tokens send zeros."""
    try:
        usage = Usage.model_validate(body.get("usage"))
    except ValidationError:
        return None
    counted = usage.prompt_tokens and "completion_tokens" in usage.model_fields_set
    return usage if counted or usage.cost is not None else None


def read_reply(model: str, body: dict[str, Any]) -> Reply:
    """The answer in a reply with HTTP 200, or a `Fault` if it holds none."""
    if body.get("error"):
        raise fault_from(body["error"])
    try:
        choice = _Choice.model_validate(body["choices"][0])
    except (LookupError, TypeError, ValidationError):
        raise Fault("the reply had no usable choices", transient=True) from None
    if choice.error or choice.finish_reason == "error":
        raise fault_from(choice.error)
    content = choice.message.content or ""
    text = content if isinstance(content, str) else "".join(part.text for part in content)
    calls = [_tool_call(call) for call in choice.message.tool_calls or []]
    cut_off = choice.finish_reason in ("length", "content_filter")
    if not text.strip() and not calls:
        reason = f" (finish reason: {choice.finish_reason})" if cut_off else ""
        raise Fault(f"the reply was empty{reason}", transient=not cut_off)
    opaque = choice.message.model_dump(exclude={"content", "tool_calls"}, exclude_none=True)
    return Reply(
        model=model, text=well_formed(text), tool_calls=calls, cut_off=cut_off, opaque=opaque
    )


def _tool_call(call: _Call) -> ToolCall:
    arguments = call.function.arguments or "{}"
    return ToolCall(
        id=well_formed(call.id or f"call_{uuid.uuid4().hex[:12]}"),
        name=well_formed(call.function.name),
        arguments=well_formed(arguments) if isinstance(arguments, str) else json.dumps(arguments),
        opaque=call.model_dump(include={"extra_content"}, exclude_none=True),
    )
