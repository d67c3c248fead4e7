"""A saved tool's parameters as the fields of a form, and what was typed as its arguments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.tools.portable import simplified

PREFIX = "argument."
"""Keeps a parameter's field apart from the form's own."""
HINTS = {"array": "A JSON list", "object": "A JSON object", "integer": "A whole number"}
JSON_TYPES: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
FORMATS = {"date-time": "As in 2026-11-30T09:00:00Z", "time": "As in 09:00"}


@dataclass(frozen=True)
class Field:
    name: str
    schema: JsonObject
    is_required: bool

    @property
    def key(self) -> str:
        return PREFIX + self.name

    @property
    def choices(self) -> list[str]:
        values = [True, False] if self._type == "boolean" else self.schema.get("enum", [])
        return [self._as_typed(each) for each in values]

    @property
    def control(self) -> str:
        """`select`, `textarea`, or the type of an `input`."""
        if self.choices:
            return "select"
        if self._type in ("array", "object"):
            return "textarea"
        return "date" if self.schema.get("format") == "date" else "text"

    @property
    def default(self) -> str:
        default = self.schema.get("default")
        return "" if default is None else self._as_typed(default)

    @property
    def hint(self) -> str:
        shape = HINTS.get(self._type) or FORMATS.get(str(self.schema.get("format")))
        return ". ".join(str(each).rstrip(".") for each in (self._description, shape) if each)

    def value_of(self, typed: str) -> Any:
        if self._type == "string":
            return typed
        try:
            value = json.loads(typed)
        except (ValueError, RecursionError) as error:
            if self._type in ("array", "object"):
                raise InvalidInput(f"{self.name} is not JSON: {error}.") from None
            return typed  # The tool's schema judges it.
        # Where text is allowed, it stays text unless it fits otherwise with each digit kept.
        allowed = _types(self.schema)
        is_rounded = isinstance(value, float) and repr(value) != typed
        fits = not (is_rounded or allowed.isdisjoint(JSON_TYPES.get(type(value), ())))
        return typed if "string" in allowed and not fits else value

    @property
    def _description(self) -> Any:
        return self.schema.get("description")

    @property
    def _type(self) -> str:
        return str(self.schema.get("type"))

    def _as_typed(self, value: Any) -> str:
        is_text = self._type == "string" and isinstance(value, str)
        return value if is_text else json.dumps(value, ensure_ascii=False)


def fields_of(schema: JsonObject) -> list[Field]:
    required = schema.get("required", [])
    properties = simplified(schema).get("properties", {}).items()
    return [Field(name, _without_null(each), name in required) for name, each in properties]


def arguments_from(schema: JsonObject, typed: Mapping[str, str]) -> JsonObject:
    """A field that was left empty takes its default. The tool's schema judges unknown names."""
    if unknown := [key for key in typed if not key.startswith(PREFIX)]:
        raise InvalidInput(
            f"The form has no field {unknown[0][:80]!r}. An argument's field is {PREFIX}NAME."
        )
    fields = {each.name: each for each in fields_of(schema)}
    named = {key.removeprefix(PREFIX): text for key, text in typed.items()}
    return {
        name: fields.get(name, Field(name, {}, False)).value_of(text)
        for name, text in named.items()
    }


def _without_null(schema: JsonObject) -> JsonObject:
    """`str | None` has the field of `str`."""
    options = [each for each in schema.get("anyOf", []) if each != {"type": "null"}]
    notes = {key: value for key, value in schema.items() if key != "anyOf"}
    return options[0] | notes if len(options) == 1 else schema


def _types(schema: JsonObject) -> set[str]:
    return {str(schema.get("type"))}.union(*map(_types, schema.get("anyOf", [])))
