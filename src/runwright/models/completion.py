"""Puts a chat completion together, from a stream's chunks or from one whole body."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any

from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from runwright.json_values import JsonObject
from runwright.models.chat import ModelReply, ToolCall
from runwright.models.faults import MAX_ERROR_LENGTH, Fault, LimitUsedUp, fault_from
from runwright.models.prices import Usage

MAX_ID_LENGTH = 200
REDACTED_KEY = "[key]"
# The members of a reasoning block that a stream sends in pieces.
BLOCK_TEXTS = ("text", "summary", "thinking")


class _Function(BaseModel):
    name: str | None = None
    arguments: str | JsonObject | None = None


class _CallDelta(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _ContentPart(BaseModel):
    text: str = ""


class _Delta(BaseModel):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[_CallDelta] | None = None
    reasoning: Any = None
    reasoning_content: str | None = None
    reasoning_details: list[JsonObject] | None = None
    thinking_blocks: list[JsonObject] | None = None


class _Choice(BaseModel):
    delta: _Delta | None = Field(None, validation_alias=AliasChoices("message", "delta"))
    finish_reason: str | None = None
    error: Any = None


class _Chunk(BaseModel):
    choice: _Choice | None = Field(None, validation_alias=AliasPath("choices", 0))


@dataclass
class _Call:
    index: int | None
    id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: JsonObject = field(default_factory=dict)


class Completion:
    """Collects one reply. `secret` is redacted from it, also if it came in pieces."""

    def __init__(self, secret: str) -> None:
        self.id: str | None = None
        self.usage: Usage | None = None
        self.error: Fault | None = None
        self.finished = False
        self.size = 0
        """How many chunks have brought output. It grows while the model is at work."""
        self._secret = secret
        self._finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {}
        self._blocks: dict[str, list[JsonObject]] = {}
        self._calls: list[_Call] = []

    def add(self, chunk: JsonObject, *, last: bool = False) -> None:
        """Takes in one chunk of a stream, or with `last` a whole body."""
        if isinstance(id := chunk.get("id"), str) and len(id) <= MAX_ID_LENGTH:
            self.id = self.id or id
        self.usage = Usage.read(chunk.get("usage")) or self.usage
        try:
            choice = _Chunk.model_validate(chunk).choice or _Choice()
        except ValidationError:
            raise Fault("the reply had no usable choices", transient=True) from None
        if chunk.get("error") or chunk.get("object") == "error":
            self.error = fault_from(chunk)
        elif choice.error or choice.finish_reason == "error":
            self.error = fault_from(choice.error)
        if choice.delta:
            self._add_delta(choice.delta, whole=last)
        self._finish_reason = choice.finish_reason or self._finish_reason
        self.finished = bool(self.finished or last or self._finish_reason or self.error)

    @property
    def text_so_far(self) -> str:
        text = self._text("content")
        # Hold back an ending that may be the start of the secret, beyond the usual "sk-".
        sizes = range(len(self._secret) - 1, len("sk-"), -1)
        return next((text[:-n] for n in sizes if text.endswith(self._secret[:n])), text)

    def reply(self, model: str, max_tokens: int) -> ModelReply:
        """Returns the answer. Raises `Fault` if there is none."""
        if self.error:
            raise self.error
        text, calls = self._text("content"), [self._tool_call(call) for call in self._calls]
        if not text.strip() and not calls:
            raise self._why_empty(max_tokens)
        opaque: JsonObject = json.loads(self._clean(json.dumps(self._blocks, ensure_ascii=False)))
        for name in ("reasoning_content", "reasoning"):
            # OpenRouter's `reasoning` only repeats its `reasoning_details`.
            if name in self._texts and not (name == "reasoning" and opaque):
                opaque[name] = self._text(name)
        cut_off = self._finish_reason in ("length", "content_filter")
        return ModelReply(model=model, text=text, tool_calls=calls, cut_off=cut_off, opaque=opaque)

    def _add_delta(self, delta: _Delta, whole: bool) -> None:
        content = delta.content
        texts = {
            "content": "".join(p.text for p in content) if isinstance(content, list) else content,
            "refusal": delta.refusal,
            "reasoning": delta.reasoning if isinstance(delta.reasoning, str) else None,
            "reasoning_content": delta.reasoning_content,
        }
        blocks = {
            "reasoning_details": delta.reasoning_details,
            "thinking_blocks": delta.thinking_blocks,
        }
        for name, text in texts.items():
            if text is not None and (text or name == "reasoning_content"):
                self._texts.setdefault(name, []).append(text)
        for name, pieces in blocks.items():
            for piece in pieces or []:
                so_far = self._blocks.setdefault(name, [])
                if whole or not (so_far and _extend_block(so_far[-1], piece)):
                    so_far.append(piece)
        for call in delta.tool_calls or []:
            self._add_call(call, whole)
        self.size += any([*texts.values(), *blocks.values(), delta.tool_calls])

    def _add_call(self, delta: _CallDelta, whole: bool) -> None:
        function = delta.function or _Function()
        call = next((call for call in reversed(self._calls) if call.index == delta.index), None)
        # Some servers give all calls one index, or none. A new id, or a name again, starts one.
        is_new = call is None or (
            delta.id != call.id if delta.id and call.id else function.name and delta.index is None
        )
        if call is None or is_new or whole:
            self._calls.append(call := _Call(delta.index, delta.id))
        call.id, call.name = call.id or delta.id, call.name or function.name or ""
        if arguments := function.arguments:
            call.arguments.append(
                arguments if isinstance(arguments, str) else json.dumps(arguments)
            )
        if delta.extra_content is not None:
            call.opaque["extra_content"] = delta.extra_content

    def _tool_call(self, call: _Call) -> ToolCall:
        return ToolCall(
            id=self._clean(call.id or f"call_{uuid.uuid4().hex[:12]}"),
            name=self._clean(call.name),
            arguments=self._clean("".join(call.arguments)) or "{}",
            opaque=call.opaque,
        )

    def _why_empty(self, max_tokens: int) -> Fault:
        reword = "Reword the task, or name another model."
        if refusal := self._text("refusal"):
            return Fault(f"it refused: {refusal[:MAX_ERROR_LENGTH]}", reword)
        if self._finish_reason == "content_filter":
            return Fault("a content filter stopped the reply", reword)
        if self._finish_reason == "length":
            return LimitUsedUp(
                f"it used up its limit of {max_tokens:,} tokens before the answer began",
                "Reasoning counts against that limit. Raise max_tokens (or max_usd, if the budget "
                "lowered it), or lower reasoning_effort.",
            )
        return Fault("the reply was empty", transient=True)

    def _text(self, name: str) -> str:
        return self._clean("".join(self._texts.get(name, ())))

    def _clean(self, text: str) -> str:
        text = text.replace(self._secret, REDACTED_KEY) if self._secret else text
        # An emoji can come as two halves of a surrogate pair, and UTF-8 has no place for a half.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _extend_block(block: JsonObject, piece: JsonObject) -> bool:
    """Adds `piece` to a reasoning block if it is its next part. A signature closes a block."""
    member = next((name for name in BLOCK_TEXTS if name in block), None)
    same = all(piece.get(name) == block.get(name) for name in ("type", "index"))
    if member is None or not same or block.get("signature"):
        return False
    text = f"{block[member] or ''}{piece.get(member) or ''}"
    block |= {name: value for name, value in piece.items() if value} | {member: text}
    return True
