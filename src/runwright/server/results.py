"""Builds a tool's result or refusal, with its images, within the limits of MCP hosts."""

import binascii
import bisect
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from runwright.errors import LimitExceeded
from runwright.json_values import JsonObject
from runwright.notebooks.model import CellOutput
from runwright.notebooks.outputs import HOW_TO_GET_THE_REST
from runwright.sandbox.output import clip
from runwright.saved.dry.results import fitted
from runwright.server.toolset import Call, Image
from runwright.unicode import utf8_json

WireResult = JsonObject
"""A result as it is sent, with the protocol's own field names."""

# These hosts pass on only `structuredContent` if there is any, so their models would see no image.
IMAGE_DROPPING_HOSTS = ("codex", "opencode")
OUTPUT_KEYS = ("stdout", "stderr", "value", "displays", "logs", "result", "error")
SHORTEST_OUTPUT = 200

# A model's API refuses the whole conversation if one image doesn't match its MIME type.
IMAGE_SIGNATURES = {
    "image/png": b"\x89PNG\r\n\x1a\n",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}


def tool_result(result: BaseModel, images: Sequence[Image], limit: int) -> WireResult:
    try:
        text = json_text(result)
        structured = from_json(text)
    except (ValueError, RecursionError):
        raise LimitExceeded("The result is nested too deeply to send. Flatten it.") from None
    if len(text) > limit and _is_of_dry_run(structured):
        text = to_json(structured := fitted(structured, limit)).decode()
    elif len(text) > limit and _shorten_outputs(structured, limit):
        text = to_json(structured).decode()
    blocks = [{"type": "image", "data": each.data, "mimeType": each.mime_type} for each in images]
    return {
        "content": [{"type": "text", "text": text}, *blocks],
        "structuredContent": structured,
        "isError": False,
    }


def refusal(message: str) -> WireResult:
    """Build an error result. Clients would check structured content, so it has none."""
    text = utf8_json({"error": message}).decode()
    return {"content": [{"type": "text", "text": text}], "isError": True}


def refusal_message(result: WireResult) -> str | None:
    return json.loads(result["content"][0]["text"])["error"] if result["isError"] else None


def json_text(model: BaseModel) -> str:
    try:
        return model.model_dump_json(by_alias=True)
    except PydanticSerializationError:
        return utf8_json(model.model_dump(by_alias=True), to_jsonable_python).decode()


def drops_images(client_name: str) -> bool:
    return any(name in client_name.lower() for name in IMAGE_DROPPING_HOSTS)


def _is_of_dry_run(result: JsonObject) -> bool:
    """Says whether the result is that of a test, or of a save with an example."""
    return "writes" in result and ("problems" in result or "signature" in result)


def _shorten_outputs(result: JsonObject, limit: int) -> bool:
    """Clip the longest outputs of code until the result fits. Gives whether any was clipped.

    Other data, such as a cell's source, an export or a page of output, is never clipped. However
    large that data is, the outputs keep half of the limit.
    """
    if "nextOffset" in result:
        return False
    reports = [result, *result.get("cells", ())]
    ran = [each for each in reports if "executionTime" in each]
    slots = [(each, key) for each in ran for key in OUTPUT_KEYS if _text(each, key)]
    texts = [_text(report, key) for report, key in slots]
    if not texts:
        return False
    room = max(limit - _size(result) + _size(texts), limit // 2)
    if _size(texts) <= room:
        return False
    widths = range(SHORTEST_OUTPUT, max(SHORTEST_OUTPUT, *map(len, texts)) + 1)
    fitting = bisect.bisect(widths, room, key=lambda most: _size([clip(t, most) for t in texts]))
    width = widths[max(0, fitting - 1)]
    for (report, key), text in zip(slots, texts, strict=True):
        if len(text) > width:
            # Only a cell's result has `truncated`, and only a cell's output is stored.
            short = clip(text, width, HOW_TO_GET_THE_REST if "truncated" in report else "")
            report[key] = [short] if key == "displays" else short
            if "truncated" in report:
                report["truncated"] = True
    return True


def _text(report: JsonObject, key: str) -> str:
    output = "\n".join(report.get(key, ())) if key == "displays" else report.get(key)
    return output if isinstance(output, str) else ""


def _size(value: object) -> int:
    return len(to_json(value).decode())


def attach_images(call: Call, output: CellOutput) -> CellOutput:
    """Attach a cell's plots to the call. Gives the output, with a notice if some didn't fit."""
    return output.with_notice(attach_bundles(call, [shown.data for shown in output.displays]))


def attach_bundles(call: Call, bundles: Iterable[Mapping[str, Any]]) -> str | None:
    """Attach the image in each MIME bundle to the call. Gives a notice if some didn't fit."""
    settings = call.app.settings
    left_out = 0
    for image in filter(None, map(_image, bundles)):
        fits = len(image.data) * 3 // 4 <= settings.result_image_limit
        if fits and len(call.images) < settings.max_result_images:
            call.images.append(image)
        else:
            left_out += 1
    if not left_out:
        return None
    return (
        f"{left_out} image(s) were not sent: a result holds {settings.max_result_images} "
        f"of up to {settings.result_image_limit.human_readable()} each. Draw fewer or smaller ones."
    )


def _image(bundle: Mapping[str, Any]) -> Image | None:
    for mime_type, signature in IMAGE_SIGNATURES.items():
        data = "".join(bundle.get(mime_type, "").split())
        try:
            if binascii.a2b_base64(data, strict_mode=True).startswith(signature):
                return Image(data, mime_type)
        except ValueError:
            continue
    return None
