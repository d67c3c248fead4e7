"""A saved tool's parameters as the fields of a form, and what was typed as its arguments."""

from collections.abc import Mapping

from runwright.errors import InvalidInput
from runwright.gate.approvals.forms import FormField
from runwright.json_values import JsonObject
from runwright.tools.portable import simplified

PREFIX = "argument."
"""Keeps a parameter's field apart from the form's own."""
HINTS = {"array": "A JSON list", "object": "A JSON object", "integer": "A whole number"}
FORMATS = {"date-time": "As in 2026-11-30T09:00:00Z", "time": "As in 09:00"}


class Field(FormField):
    """A form field, with the control and the hint that the page shows for it."""

    @property
    def key(self) -> str:
        return PREFIX + self.name

    @property
    def control(self) -> str:
        """`select`, `textarea`, or the type of an `input`."""
        if self.type in ("array", "object"):
            return "textarea"
        if self.choices or self.type == "boolean":
            return "select"
        return "date" if self.schema.get("format") == "date" else "text"

    @property
    def hint(self) -> str:
        shape = HINTS.get(self.type) or FORMATS.get(str(self.schema.get("format")))
        return ". ".join(each.rstrip(".") for each in (self.description, shape) if each)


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
