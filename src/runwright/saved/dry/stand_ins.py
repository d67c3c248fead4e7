"""Makes up the result of a write that is held back."""

import base64
import re
from typing import Any

from runwright.clock import now
from runwright.gate.effect import Effect
from runwright.gate.results import Reply, ToolResult
from runwright.json_values import JsonObject, as_list, as_object, referenced
from runwright.tools.openapi.requests import ApiOperation
from runwright.tools.source import Tool

NOT_SENT = "Not sent: this is a dry run, and the result is a stand-in."
MOST_PARTS = 200
MAX_DEPTH = 6
TROUBLE = re.compile(r"error|fail|warn|reject|invalid", re.IGNORECASE)
"""Fields with such names stay empty, since a stand-in stands for a success."""
EMPTY = {"string": "", "integer": 0, "number": 0, "boolean": False, "array": [], "object": {}}
TEXTS = {
    "uri": "https://example.com/",
    "email": "stand-in@example.com",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def stand_in(effect: Effect, last: ToolResult | None, tool: Tool | None) -> ToolResult:
    """Returns the write's `last` real result if there is one, or else one that fits its schema."""
    if last:
        return _marked(last.copy())
    if effect.kind == "request":
        headers = [["Content-Type", "application/json"]]
        body = base64.b64encode(b"{}").decode()
        reply = Reply({"reason": "OK", "headers": headers, "length": 2, "body": body}, status=200)
    else:
        schema = tool.output_schema if tool else None
        data = _Sample(schema).of(schema) if schema else {}
        reply = (
            Reply(data, status=200, headers={}) if isinstance(tool, ApiOperation) else Reply(data)
        )
    return _marked(effect.answered(reply))


def _marked(result: ToolResult) -> ToolResult:
    result.pop("edited_arguments", None)
    result["logs"], result["is_stand_in"] = [NOT_SENT], True
    return result


class _Sample:
    """Builds a small value for a schema, which is untrusted."""

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._parts = 0

    def of(self, given: object, depth: int = 0, *, is_empty: bool = False) -> Any:
        schema = as_object(given)
        self._parts += 1
        if depth > MAX_DEPTH or self._parts > MOST_PARTS:
            return None
        if isinstance(reference := schema.get("$ref"), str):
            return self.of(referenced(self._root, reference), depth + 1, is_empty=is_empty)
        if choices := [schema["const"]] if "const" in schema else as_list(schema.get("enum")):
            return next((each for each in choices if not TROUBLE.search(str(each))), choices[0])
        if options := as_list(schema.get("anyOf") or schema.get("oneOf")):
            values = [self.of(each, depth + 1, is_empty=is_empty) for each in options[:MAX_DEPTH]]
            others = [each for each in values if each is not None]
            return others[0] if others and not (is_empty and None in values) else None
        if parts := as_list(schema.get("allOf"))[:MAX_DEPTH]:
            objects = (as_object(self.of(each, depth + 1)) for each in parts)
            return {name: value for each in objects for name, value in each.items()}
        kinds = list(map(str, as_list(schema.get("type")) or [schema.get("type", "object")]))
        kind = next((each for each in kinds if each != "null"), "null")
        if is_empty:
            return None if "null" in kinds else EMPTY.get(kind)
        return self._of_kind(kind, schema, depth + 1)

    def _of_kind(self, kind: str, schema: JsonObject, depth: int) -> Any:
        if kind == "object":
            required = as_list(schema.get("required"))
            return {
                name: self.of(field, depth, is_empty=bool(TROUBLE.search(name)))
                for name, field in as_object(schema.get("properties")).items()
                if name in required or not TROUBLE.search(name)
            }
        if kind == "array":
            return [self.of(schema["items"], depth)] if schema.get("items") else []
        if kind == "string":
            times = {"date": now().date().isoformat(), "date-time": now().isoformat()}
            return (TEXTS | times).get(str(schema.get("format")), "stand-in")
        return {"integer": 1, "number": 1, "boolean": True}.get(kind)
