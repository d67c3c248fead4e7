"""Shows a JSON value of any size in a bounded number of bytes."""

import json
from itertools import islice
from typing import Any

from runwright.models.chat import utf8_size
from runwright.sandbox.output import clip
from runwright.unicode import printable_line

# Items of a list, keys of an object, characters of a string, depth: the first that fits is used.
SAMPLE_SIZES = ((3, 40, 4000, 8), (3, 30, 400, 7), (2, 20, 120, 6), (1, 12, 60, 5), (1, 5, 30, 3))
SHAPE_SIZES = ((40, 8), (15, 5), (6, 3), (3, 1))
ITEMS_COMPARED = 20
KEY_LENGTH = 60
MAX_SAMPLE_BYTES = 6000
TYPE_NAMES = {type(None): "null"}


to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def size_of(value: Any) -> int:
    return utf8_size(to_json(value))


def shown(value: Any, limit: int) -> dict[str, Any]:
    """Returns the value as `data` if it fits, or else its size, its shape and a sample."""
    if (size := size_of(value)) <= limit:
        return {"data": value}
    limit = min(limit, MAX_SAMPLE_BYTES)
    shapes = (_shape([value], keys, depth) for keys, depth in SHAPE_SIZES)
    shape = next((shape for shape in shapes if size_of(shape) <= limit // 3), "…")
    return {"too_large": f"{size:,} bytes", "shape": shape, "sample": sample(value, limit // 2)}


def page(value: Any, offset: int, limit: int) -> dict[str, Any]:
    """Returns as much of a text, or of another value's JSON, as fits from `offset` on."""
    text = value if isinstance(value, str) else to_json(value)
    length = limit
    while (size := size_of(part := text[offset : offset + length])) > limit:
        length = len(part) * limit // size
    end = offset + len(part)
    return {"text": part, "length": len(text), "next_offset": end if end < len(text) else None}


def sample(value: Any, limit: int) -> Any:
    """Returns the value if it fits, or else a copy with its texts, lists and objects cut short."""
    if isinstance(value, str):
        return fitted(value, limit)
    if size_of(value) <= limit:
        return value
    samples = (_beginning(value, *sizes) for sizes in SAMPLE_SIZES)
    return next((each for each in samples if size_of(each) <= limit), "…")


def fitted(text: str, limit: int) -> str:
    """Cuts the middle out of a text, so that it takes at most `limit` bytes as JSON."""
    room = limit
    while room and size_of(cut := clip(text, room)) > limit:
        room = room * 2 // 3
    return cut


def one_line(text: str, width: int) -> str:
    start = printable_line(text[: 4 * width])
    line = " ".join(start.split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def _beginning(value: Any, items: int, keys: int, characters: int, depth: int) -> Any:
    def inner(each: Any) -> Any:
        return _beginning(each, items, keys, characters, depth - 1)

    if isinstance(value, str) and len(value) > characters:
        return f"{value[:characters]}… ({len(value):,} characters)"
    if isinstance(value, list | dict) and value and depth == 0:
        return "…"
    if isinstance(value, list):
        more = [f"… {len(value) - items:,} more"] if len(value) > items else []
        return [*map(inner, value[:items]), *more]
    if isinstance(value, dict):
        kept = {key[:KEY_LENGTH]: inner(each) for key, each in islice(value.items(), keys)}
        return kept | ({"…": f"{len(value) - keys:,} more"} if len(value) > keys else {})
    return value


def _shape(values: list[Any], keys: int, depth: int) -> str:
    """Describes the common type of several values, such as the items of a list."""
    scalars = (type(each) for each in values if not isinstance(each, list | dict))
    kinds = list(dict.fromkeys(TYPE_NAMES.get(kind, kind.__name__) for kind in scalars))
    if lists := [each for each in values if isinstance(each, list)]:
        items = [item for each in lists for item in each[:ITEMS_COMPARED]][:ITEMS_COMPARED]
        count = f"{len(lists[0]):,} × " if len(values) == 1 else ""
        kinds.append(f"[{count}{_shape(items, keys, depth - 1)}]" if items and depth else "list")
    if objects := [each for each in values if isinstance(each, dict)]:
        kinds.append(_object_shape(objects, keys, depth) if depth else "dict")
    return " | ".join(kinds)


def _object_shape(objects: list[dict[str, Any]], keys: int, depth: int) -> str:
    names = list(dict.fromkeys(name for each in objects for name in islice(each, keys + 1)))
    members = []
    for name in names[:keys]:
        found = [each[name] for each in objects if name in each]
        optional = "?" if len(found) < len(objects) else ""
        members.append(f"{name[:KEY_LENGTH]}{optional}: {_shape(found, keys, depth - 1)}")
    return f"{{{', '.join([*members, '…'] if len(names) > keys else members)}}}"
