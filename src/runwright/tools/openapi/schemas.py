"""Rewrites a spec's schemas as plain JSON Schema, with no references and of a bounded size.

What is too deep or can't be understood allows any value, and is left to the service to judge.
"""

import math
from typing import Any, NamedTuple

from runwright.errors import LimitExceeded
from runwright.json_values import JsonObject, as_list, as_object
from runwright.tools.openapi.document import SpecError, target_of

MOST_DESCRIPTION = 1000
WRAPPER_SIZE, MOST_FIELDS = 4, 400
MOST_PARTS = 5_000_000
TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": int | float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}
LIMITS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
CHOICES = ("oneOf", "anyOf")
NESTING = frozenset(("properties", "items", "additionalProperties", *CHOICES))


class _Written(NamedTuple):
    schema: JsonObject
    size: int
    is_whole: bool


class SchemaWriter:
    """Writes the schemas of requests, or those of replies. Equal parts share one object."""

    def __init__(self, spec: JsonObject, *, of_requests: bool) -> None:
        self._spec = spec
        self._of_requests = of_requests
        self._hidden = "readOnly" if of_requests else "writeOnly"
        self._most_depth, self._most_size = (8, 400) if of_requests else (6, 30)
        self._parts = 0
        # Each value keeps its node alive, so that no other node gets the same id.
        self._merged: dict[int | str, tuple[Any, JsonObject]] = {}
        self._written: dict[tuple[int, int], tuple[Any, _Written]] = {}

    def of(self, node: Any) -> JsonObject:
        """Writes a schema to as many levels as fit its size limit. Don't change the result."""
        merged = self.merged(node)
        best = self._write(merged, 0)
        for depth in range(1, self._most_depth + 1):
            # The first level of fields is worth having, also inside a list or a wrapper.
            most_size = self._most_size if best.size > WRAPPER_SIZE else MOST_FIELDS
            if best.is_whole or (deeper := self._write(merged, depth)).size > most_size:
                break
            best = deeper
        return best.schema

    def count(self, parts: int) -> None:
        """Counts work, since references can make a small spec stand for an endless one."""
        self._parts += parts
        if self._parts > MOST_PARTS:
            raise LimitExceeded(f"its schemas come to over {MOST_PARTS:,} parts. Split it")

    def merged(self, node: Any) -> JsonObject:
        """Returns a schema with its `$ref` and `allOf` folded in. Its parts stay as they are."""
        if not isinstance(node, dict):
            return {}
        reference = node.get("$ref") if isinstance(node.get("$ref"), str) else None
        if reference is None and "allOf" not in node:
            return node
        key = reference if reference and len(node) == 1 else id(node)
        if key not in self._merged:
            self._merged[key] = node, {}  # A schema that includes itself adds nothing to itself.
            try:
                self._merged[key] = node, self._fold(node, reference)
            except RecursionError:
                del self._merged[key]
                raise
        return self._merged[key][1]

    def fields(self, merged: JsonObject) -> tuple[JsonObject, list[str]]:
        """Returns the fields and the required names, without those of the other direction."""
        listed = as_object(merged.get("properties"))
        fields = {k: v for k, v in listed.items() if self.merged(v).get(self._hidden) is not True}
        names = (name for name in as_list(merged.get("required")) if isinstance(name, str))
        return fields, [*dict.fromkeys(n for n in names if n in fields or n not in listed)]

    def _fold(self, node: JsonObject, reference: str | None) -> JsonObject:
        parts = [*as_list(node.get("allOf"))]
        if reference is not None:
            try:
                parts.append(target_of(self._spec, reference))
            except SpecError as error:
                parts.append({"description": f"Its form is unknown, since {error}."})
        own = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        whole: JsonObject = {}
        fields: JsonObject = {}
        required: list[str] = []
        for part in [*map(self.merged, parts), own]:
            self.count(sum(len(each) for each in part.values() if isinstance(each, dict | list)))
            whole |= part
            required += [each for each in as_list(part.get("required")) if isinstance(each, str)]
            for name, field in as_object(part.get("properties")).items():
                is_refined = name in fields and fields[name] is not field
                fields[name] = {"allOf": [fields[name], field]} if is_refined else field
        whole["required"] = [*dict.fromkeys(required)]
        return whole | {"properties": fields} if fields else whole

    def _write(self, merged: JsonObject, depth: int) -> _Written:
        is_flat = NESTING.isdisjoint(merged)
        key = (id(merged), 0 if is_flat else depth)
        if key not in self._written:
            schema = self._top(merged)
            size = 1 + len(schema.get("enum", ())) // 10
            parts = self._add_parts(schema, merged, depth - 1) if depth and not is_flat else []
            is_whole = is_flat or (depth > 0 and all(each.is_whole for each in parts))
            self.count(size + len(parts))
            size += sum(each.size for each in parts)
            self._written[key] = merged, _Written(schema, size, is_whole)
        return self._written[key][1]

    def _add_parts(self, schema: JsonObject, merged: JsonObject, depth: int) -> list[_Written]:
        """Adds the schemas of the fields, items and choices, and returns them."""
        parts = []

        def write(node: Any) -> JsonObject:
            parts.append(self._write(self.merged(node), depth))
            return parts[-1].schema

        fields, _ = self.fields(merged)
        if fields:
            schema["properties"] = {name: write(field) for name, field in fields.items()}
        if isinstance(merged.get("items"), dict) and "prefixItems" not in merged:
            items = merged["items"]
            # Many specs list the values of an item on the list itself.
            is_of_items = "enum" in merged and "enum" not in self.merged(items)
            schema["items"] = write(items | {"enum": merged["enum"]} if is_of_items else items)
        if (rest := merged.get("additionalProperties")) and "patternProperties" not in merged:
            schema["additionalProperties"] = write(rest)
        elif rest is False and not is_open(merged) and not choices_of(merged):
            schema["additionalProperties"] = False
        if options := choices_of(merged):
            schema["anyOf"] = [*map(write, options)]
            schema["anyOf"] += [{"type": "null"}] if _is_nullable(merged) else []
        return parts

    def _top(self, merged: JsonObject) -> JsonObject:
        """Writes what a schema says of a value itself, and not of its parts."""
        schema: JsonObject = {}
        if types := types_of(merged):
            types += ["null"] if _is_nullable(merged) and "null" not in types else []
            schema["type"] = types[0] if len(types) == 1 else types
        values = [merged["const"]] if "const" in merged else as_list(merged.get("enum"))
        # A spec may list `1` among texts. No value would fit both, so the service judges.
        if values and all(_fits(each, types) for each in values):
            lacks_null = _is_nullable(merged) and None not in values
            schema["enum"] = [*values, None] if lacks_null else values
        if "required" in merged and (required := self.fields(merged)[1]):
            schema["required"] = required
        return schema | _notes(merged) if self._of_requests else schema


def types_of(merged: JsonObject) -> list[str]:
    """Returns the names of a schema's types, or none if it has an unknown one or allows all."""
    given = merged.get("type")
    if given is None and not choices_of(merged):
        given = "object" if "properties" in merged else "array" if "items" in merged else None
    names = ["null" if each is None else str(each) for each in as_list(given)] or [str(given)]
    return names if all(name in TYPES for name in names) else []


def choices_of(merged: JsonObject) -> list[Any]:
    return as_list(merged.get("oneOf") or merged.get("anyOf"))


def is_open(merged: JsonObject) -> bool:
    """Says whether an object is meant to have more fields than it lists, as a subtype's are."""
    has_subtypes = "discriminator" in merged and not choices_of(merged)
    is_map = merged.get("additionalProperties", False) is not False
    return has_subtypes or is_map or "patternProperties" in merged


def is_file(merged: JsonObject) -> bool:
    is_raw = "contentMediaType" in merged and "contentEncoding" not in merged
    return is_raw or merged.get("type") == "file" or merged.get("format") in ("binary", "file")


def _notes(merged: JsonObject) -> JsonObject:
    """Returns the limits and the words that help a caller to choose a value."""
    notes = {key: merged[key] for key in LIMITS if key in merged and _is_number(merged[key])}
    for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if merged.get(flag) is True and bound in notes:
            notes[flag] = notes.pop(bound)
    for key in ("description", "format", "pattern"):
        if isinstance(text := merged.get(key), str) and text:
            notes[key] = text[:MOST_DESCRIPTION]
    default = merged.get("default")
    if _is_number(default) or (isinstance(default, str | bool) and len(str(default)) <= 100):
        notes["default"] = default
    return notes


def _is_nullable(merged: JsonObject) -> bool:
    return merged.get("nullable") is True or merged.get("x-nullable") is True


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _fits(value: object, types: list[str]) -> bool:
    if isinstance(value, dict | list) or (type(value) is float and not math.isfinite(value)):
        return False
    return value is None or not types or any(isinstance(value, TYPES[name]) for name in types)
