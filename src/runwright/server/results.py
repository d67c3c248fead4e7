"""The one shape of a tool's result, and of its refusal."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from runwright import errors
from runwright.errors import LimitExceeded
from runwright.server.hosts import shorten_outputs
from runwright.server.toolset import Image
from runwright.unicode import without_surrogates

WireResult = dict[str, Any]


def tool_result(result: BaseModel, images: Sequence[Image], limit: int) -> WireResult:
    try:
        text = json_text(result)
        structured = from_json(text)
    except (ValueError, RecursionError):
        raise LimitExceeded("The result is nested too deeply to send. Flatten it.") from None
    if len(text) > limit and shorten_outputs(structured, limit):
        text = to_json(structured).decode()
    blocks = [{"type": "image", "data": each.data, "mimeType": each.mime_type} for each in images]
    return {
        "content": [{"type": "text", "text": text}, *blocks],
        "structuredContent": structured,
        "isError": False,
    }


def refusal(message: str) -> WireResult:
    """It has no structured content, which clients would check against the output schema."""
    text = without_surrogates(json.dumps({"error": message}, ensure_ascii=False))
    return {"content": [{"type": "text", "text": text}], "isError": True}


def refusal_message(result: WireResult) -> str | None:
    return json.loads(result["content"][0]["text"])["error"] if result["isError"] else None


def explain(error: Exception) -> str:
    return without_surrogates(errors.explain(error))


def json_text(model: BaseModel) -> str:
    try:
        return model.model_dump_json(by_alias=True)
    except PydanticSerializationError:
        data = model.model_dump(by_alias=True)
        return without_surrogates(json.dumps(data, ensure_ascii=False, default=to_jsonable_python))
