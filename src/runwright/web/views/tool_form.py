"""Draws the fields of a JSON Schema as a form's controls, and reads what was typed into them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import quote, unquote

from runwright.errors import InvalidInput
from runwright.gate.approvals.forms import SHAPES, FormField, fields_of, read_fields
from runwright.gate.approvals.records import Approval
from runwright.json_values import JsonObject, as_list

PREFIX = "argument."
"""Keeps a parameter's field apart from the form's own."""
FORMATS = {
    "date-time": "As in 2026-11-30T09:00:00Z",
    "time": "As in 09:00",
    "decimal": "A number, with all its digits",
}
ANYTHING = "JSON, or else plain text"
NOT_TAKEN = "The tool no longer takes this. Empty the field to drop it"


@dataclass(frozen=True)
class Control:
    """A field, with the value that the form shows in it at first."""

    field: FormField
    has_value: bool = False
    value: object = None
    is_taken: bool = True
    """False for a stored value whose parameter is gone."""

    @property
    def key(self) -> str:
        return PREFIX + quote(self.field.name, safe="", errors="replace")

    @property
    def text(self) -> str:
        """Its value, as a browser will send it back."""
        text = self.field.text_of(self.value) if self.has_value else ""
        return re.sub("[\0\ud800-\udfff]", "\ufffd", re.sub(r"\r\n?", "\n", text))

    @property
    def kind(self) -> str:
        """`ticks`, `select`, `textarea`, or the type of an `input`."""
        field = self.field
        if self.options:
            return "ticks" if field.type == "array" else "select"
        if field.format == "date" and re.fullmatch(r"(\d{4}-\d\d-\d\d)?", self.text):
            return "date"
        is_one_line = field.format or field.type in ("integer", "number")
        return "text" if is_one_line and "\n" not in self.text else "textarea"

    @property
    def options(self) -> dict[str, str]:
        """The titles of what can be picked, by the text that is sent."""
        field = self.field
        options = field.choices or (
            {"true": "true", "false": "false"} if field.type == "boolean" else {}
        )
        if options and self.text and field.type != "array":
            options.setdefault(self.text, self.text)  # A stored value may be no choice any more.
        return options

    @property
    def ticked(self) -> list[str]:
        return list(map(self.field.text_of, as_list(self.value)))

    @property
    def placeholder(self) -> str:
        """What an empty field stands for."""
        if self.has_value and not self.text:
            return "None" if self.value is None else "Empty text"
        return self.field.default_text and f"Default: {self.field.default_text}"

    @property
    def is_required(self) -> bool:
        return self.field.is_required and not (self.has_value and not self.text)

    @property
    def hint(self) -> str:
        field = self.field
        shape = FORMATS.get(field.format) or SHAPES.get(field.type, "")
        shape = "" if self.options else ANYTHING if "any" in field.types else shape
        parts = (field.description, shape[:1].upper() + shape[1:] if self.is_taken else NOT_TAKEN)
        return ". ".join(each.rstrip(".") for each in parts if each)


def controls_of(schema: JsonObject, current: JsonObject | None = None) -> list[Control]:
    """Returns a control for each parameter, and for each other name in the stored arguments."""
    current, fields = current or {}, {each.name: each for each in read_fields(schema)}
    others = [FormField(name, {}) for name in current if name not in fields]
    return [
        *(Control(each, name in current, current.get(name)) for name, each in fields.items()),
        *(Control(each, True, current[each.name], _is_open(schema)) for each in others),
    ]


def controls_of_question(question: Approval) -> list[Control]:
    """The defaults are filled in, since a reply has only what its form sends."""
    return [Control(each, each.default is not None, each.default) for each in fields_of(question)]


def arguments_from(
    schema: JsonObject, typed: Mapping[str, str], current: JsonObject | None = None
) -> JsonObject:
    """Reads a posted form. `current` has the stored arguments that the form was filled with."""
    controls = controls_of(schema, current)
    known = {each.field.name for each in controls}
    for key in typed:
        if not key.startswith(PREFIX):
            raise InvalidInput(
                f"The form has no field {key[:80]!r}. An argument's field is {PREFIX}NAME."
            )
        if (name := unquote(key.removeprefix(PREFIX))) not in known:
            if not _is_open(schema):
                raise InvalidInput(
                    f"The tool takes no argument {name[:80]!r}. If it has a new version, reload "
                    "the page to get that one's fields."
                )
            controls.append(Control(FormField(name, {})))
    return values_from(controls, typed)


def values_from(controls: list[Control], typed: Mapping[str, str]) -> JsonObject:
    """A field that is left as it was shown keeps its exact value. An empty one is left out."""
    sent = {unquote(key): text for key, text in typed.items()}
    values: JsonObject = {}
    for each in controls:
        name, key = each.field.name, unquote(each.key)
        text = sent.get(key, "")
        if each.kind == "ticks":
            ticked = [v for at, v in enumerate(each.options) if f"{each.key}:{at}" in typed]
            # An empty list is sent only where its absence would bring the default back.
            if ticked or each.has_value or each.field.is_required:
                values[name] = ticked
        elif each.has_value and text == each.text and (text or each.is_taken):
            values[name] = each.value
        elif text:
            values[name] = each.field.value_of(text)
    return values


def _is_open(schema: JsonObject) -> bool:
    return bool(schema.get("additionalProperties"))
