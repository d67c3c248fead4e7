"""Turns the values that people return and pass to tools into JSON."""

from __future__ import annotations

import binascii
import dataclasses
import enum
import inspect
import io
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

# These types are pandas' marks for a missing value.
MISSING_TYPES = ("NAType", "NaTType")
# The first method that a value has is used: pydantic, polars, Arrow, pandas, numpy, dates.
CONVERTERS = ("model_dump", "to_dicts", "to_pylist", "to_dict", "tolist", "to_list", "isoformat")


def encode(message: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(message, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(_to_json_types(message), ensure_ascii=False)
    return text.encode(errors="replace")


def as_json(value: Any) -> Any:
    return json.loads(encode({"value": value}))["value"]


def _to_json_types(value: Any) -> Any:
    """Converts a value to JSON's types throughout, keys included. NaN and infinity become null."""
    if isinstance(value, dict):
        return {_key(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_to_json_types(item) for item in value]
    if isinstance(value, float):
        return value if abs(value) < float("inf") else None
    return (
        value if value is None or isinstance(value, (str, int)) else _to_json_types(_plain(value))
    )


def _key(key: Any) -> Any:
    plain = _to_json_types(key)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, (list, dict)) else plain


def _plain(value: Any) -> Any:
    """Converts a set, array, table, date or record to JSON's nearest form, and others to text."""
    if inspect.iscoroutine(value):
        raise TypeError(f"{value.__name__}() was called without await")
    if type(value).__name__ in MISSING_TYPES:
        return None
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, (bytes, bytearray)):
        with suppress(UnicodeDecodeError):
            return value.decode()
        return {"base64": binascii.b2a_base64(value, newline=False).decode()}
    # An IP network can be iterated, which would give each of its addresses.
    if isinstance(value, (type, io.IOBase)) or hasattr(value, "with_prefixlen"):
        return str(value)
    if hasattr(value, "model_dump"):
        # A model may hold what pydantic can't write, such as a table.
        with suppress(TypeError, ValueError):
            return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "columns") and hasattr(value, "reset_index"):
        return _records(value)
    for method in CONVERTERS:
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else str(value)


def _records(frame: Any) -> Any:
    """Returns a pandas table's rows. A meaningful index, as after `groupby`, becomes a column."""
    names = set(frame.index.names)
    is_numbering = names == {None} and frame.index.dtype.kind in "iu"
    keeps_index = not is_numbering and names.isdisjoint(frame.columns)
    return (frame.reset_index() if keeps_index else frame).to_dict("records")
