"""What a person types: edited arguments, and the fields of another server's question."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runwright.errors import InvalidInput
from runwright.gate.approvals.records import Approval
from runwright.json_values import JsonObject

TRUTHS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}


def parse_arguments(text: str | bytes) -> JsonObject:
    example = 'Write an object, such as {"text": "Hello"}.'
    try:
        given = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The arguments are not JSON: {error}. {example}") from None
    if not isinstance(given, dict):
        raise InvalidInput(f"The arguments are no JSON object. {example}")
    return given


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@dataclass(frozen=True)
class FormField:
    """MCP allows only flat fields: text, a number, a boolean, or one or several choices."""

    name: str
    type: str
    title: str
    description: str
    is_required: bool
    choices: dict[str, str]
    """Titles, by value."""
    default: Any

    @property
    def default_text(self) -> str:
        if isinstance(self.default, list):
            return ", ".join(map(str, self.default))
        is_text = self.default is None or isinstance(self.default, str)
        return (self.default or "") if is_text else json.dumps(self.default)

    def value_of(self, text: str) -> Any:
        """Text that doesn't fit stays text, and the schema's check then names the field."""
        if self.type == "array":
            return split_names(text)
        if self.type == "boolean":
            return TRUTHS.get(text.strip().lower(), text)
        return text


def fields_of(question: Approval) -> list[FormField]:
    schema = question.input_schema or {}
    required = _listed(schema.get("required"))
    return [
        FormField(
            name,
            str(field.get("type", "string")),
            str(field.get("title") or name),
            str(field.get("description") or ""),
            name in required,
            _choices(_object(field.get("items")) or field),
            field.get("default"),
        )
        for name, given in _object(schema.get("properties")).items()
        for field in [_object(given)]
    ]


def reply_from(question: Approval, typed: Mapping[str, str]) -> JsonObject | None:
    """A field that was left empty is left out. None for a question with no form."""
    if question.input_schema is None:
        return None
    fields = fields_of(question)
    return {each.name: each.value_of(typed[each.name]) for each in fields if typed.get(each.name)}


def _choices(field: JsonObject) -> dict[str, str]:
    if titled := [_object(each) for each in _listed(field.get("oneOf") or field.get("anyOf"))]:
        named = (each for each in titled if "const" in each)
        return {str(each["const"]): str(each.get("title", each["const"])) for each in named}
    values = list(map(str, _listed(field.get("enum"))))
    titles = dict(zip(values, map(str, _listed(field.get("enumNames"))), strict=False))
    return {value: titles.get(value, value) for value in values}


def _object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
