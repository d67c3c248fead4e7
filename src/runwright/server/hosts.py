"""What the programs that host a model need of a result."""

import bisect
from typing import Any

from pydantic_core import to_json

from runwright.notebooks.outputs import HOW_TO_GET_THE_REST
from runwright.sandbox.output import clip

# They pass on only `structuredContent` where there is some, so their models would see no image.
IMAGE_DROPPING_HOSTS = ("codex", "opencode")
OUTPUT_KEYS = ("stdout", "stderr", "value", "displays", "logs", "result", "error")
SHORTEST_OUTPUT = 200


def drops_images(client_name: str) -> bool:
    return any(name in client_name.lower() for name in IMAGE_DROPPING_HOSTS)


def shorten_outputs(result: dict[str, Any], limit: int) -> bool:
    """Cuts the longest outputs of code until the result fits, and says whether it cut any.

    Data, such as a cell's source, an export or a page of output, is never cut. Nor does it take
    more than half of the outputs' room.
    """
    if "nextOffset" in result:
        return False
    holders = [result, *result.get("cells", ())]
    ran = [each for each in holders if "executionTime" in each]
    slots = [(each, key) for each in ran for key in OUTPUT_KEYS if _text(each, key)]
    texts = [_text(holder, key) for holder, key in slots]
    if not texts:
        return False
    room = max(limit - _size(result) + _size(texts), limit // 2)
    if _size(texts) <= room:
        return False
    widths = range(SHORTEST_OUTPUT, max(SHORTEST_OUTPUT, *map(len, texts)) + 1)
    fitting = bisect.bisect(widths, room, key=lambda most: _size([clip(t, most) for t in texts]))
    width = widths[max(0, fitting - 1)]
    for (holder, key), text in zip(slots, texts, strict=True):
        if len(text) > width:
            # Only a cell's result has `truncated`, and only a cell's output is stored.
            short = clip(text, width, HOW_TO_GET_THE_REST if "truncated" in holder else "")
            holder[key] = [short] if key == "displays" else short
            if "truncated" in holder:
                holder["truncated"] = True
    return True


def _text(holder: dict[str, Any], key: str) -> str:
    output = "\n".join(holder.get(key, ())) if key == "displays" else holder.get(key)
    return output if isinstance(output, str) else ""


def _size(value: object) -> int:
    return len(to_json(value).decode())
