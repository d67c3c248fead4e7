"""Some useful text for every display, for a reader that can't see it. Its data is untrusted."""

import base64
import json
from array import array
from collections.abc import Mapping
from typing import Any

PLOTLY = "application/vnd.plotly.v1+json"
MARKUP = ("text/markdown", "text/latex", "text/html")
ARRAY_TYPES = {
    "i1": "b",
    "u1": "B",
    "i2": "h",
    "u2": "H",
    "i4": "i",
    "u4": "I",
    "f4": "f",
    "f8": "d",
}
MOST_TRACES, MOST_VALUES, MOST_CHARACTERS = 12, 12, 200


def display_text(data: Mapping[str, Any]) -> str:
    """The plain text, unless that only names the object. Never an encoded image."""
    plain = str(data.get("text/plain", ""))
    if isinstance(figure := data.get(PLOTLY), dict) and not plain:
        return _plotly(figure)
    if plain and not plain.startswith("<IPython.core.display."):
        return plain
    if "application/json" in data:
        return json.dumps(data["application/json"], ensure_ascii=False)
    markup = (str(data.get(kind, "")) for kind in MARKUP)
    if readable := next((text for text in markup if text and ";base64," not in text), plain):
        return readable
    kinds = ", ".join(kind for kind in data if kind != "text/plain")[:MOST_CHARACTERS]
    return f"<An output of type {kinds}>" if kinds else ""


def _plotly(figure: dict[str, Any]) -> str:
    traces = figure["data"] if isinstance(figure.get("data"), list) else []
    titles = {
        "title": _at(figure, "layout", "title", "text"),
        "x axis": _at(figure, "layout", "xaxis", "title", "text"),
        "y axis": _at(figure, "layout", "yaxis", "title", "text"),
    }
    lines = [f"Plotly figure with {len(traces)} trace(s). {_fields(titles)}".rstrip()]
    for trace in traces[:MOST_TRACES]:
        values = {key: _at(trace, key) for key in ("type", "name", "x", "y", "labels", "values")}
        lines.append(f"- {_fields(values)}")
    return "\n".join(lines)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _fields(values: dict[str, Any]) -> str:
    return "; ".join(f"{key}: {_brief(value)}" for key, value in values.items() if value)


def _brief(value: Any) -> str:
    if isinstance(value, dict) and "bdata" in value:
        value = _typed_array(value)
    if not isinstance(value, list):
        return str(value)[:MOST_CHARACTERS]
    more = f" and {len(value) - MOST_VALUES:,} more" if len(value) > MOST_VALUES else ""
    return str(value[:MOST_VALUES])[:MOST_CHARACTERS] + more


def _typed_array(value: dict[str, Any]) -> Any:
    """Plotly sends NumPy's arrays as base64."""
    try:
        return array(ARRAY_TYPES[value["dtype"]], base64.b64decode(value["bdata"])).tolist()
    except (KeyError, TypeError, ValueError):
        return "(encoded)"
