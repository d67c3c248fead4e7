"""Reads what a person types: arguments as JSON, and the fields of a form for a JSON Schema."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from runwright.errors import InvalidInput
from runwright.gate.approvals.records import Approval
from runwright.json_values import JsonObject, as_list, as_object
from runwright.unicode import decode

TRUTHS = {"true": True, "yes": True, "y": True, "false": False, "no": False, "n": False}
JSON_TYPES: dict[type, tuple[str, ...]] = {
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}


@dataclass(frozen=True)
class Choice:
    """An answer to a `repeat` or an `outcome`."""

    label: str
    command: str
    """The subcommand of `runwright approvals` that gives it: `approve`, `skip` or `deny`."""

    @property
    def fields(self) -> JsonObject:
        """The fields of its `Decision`."""
        return {"approve": self.command != "deny", "skip": self.command == "skip"}


# These words differ from those for a plain call, so that no habit answers them.
CHOICES = {
    "repeat": {
        "done": Choice("Skip it: it was done already", "skip"),
        "send": Choice("Send it: it is a new one", "approve"),
        "deny": Choice("Deny it", "deny"),
    },
    "outcome": {
        "arrived": Choice("It arrived", "skip"),
        "resend": Choice("It didn't arrive: the job may send it again", "approve"),
        "never": Choice("Never send it", "deny"),
    },
    "restore": {"release": Choice("It has caught up: let it send without asking me", "approve")},
}


def answer_label(approval: Approval) -> str | None:
    """Says what the answer to a `repeat` or an `outcome` meant, which its state alone doesn't."""
    command = {"approved": "approve", "skipped": "skip", "denied": "deny"}.get(approval.state)
    choices = CHOICES.get(approval.kind, {}).values()
    return next((each.label for each in choices if each.command == command), None)


def parse_arguments(text: str | bytes) -> JsonObject:
    example = 'Write an object, such as {"text": "Hello"}.'
    try:
        given = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else decode(text))
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"The arguments are not JSON: {error}. {example}") from None
    if not isinstance(given, dict):
        raise InvalidInput(f"The arguments are no JSON object. {example}")
    return given


def parse_patterns(entries: Iterable[str]) -> dict[str, str]:
    """Reads entries of the form `KEY=GLOB`."""
    found: dict[str, str] = {}
    for entry in entries:
        name, _, pattern = (part.strip() for part in entry.partition("="))
        if not (name and pattern):
            raise InvalidInput(
                f"Write a pattern as KEY=GLOB, as in path=/a/*, not {entry[:100]!r}."
            )
        if found.setdefault(name, pattern) != pattern:
            raise InvalidInput(f"A rule has one pattern for {name[:100]!r}. Make a rule for each.")
    return found


def split_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip()]


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@dataclass(frozen=True)
class FormField:
    """One property of a JSON Schema, as a field into which a person types text."""

    name: str
    schema: JsonObject
    is_required: bool
    uses_commas: bool = False
    """Whether a list is typed with commas between its items. Otherwise it is typed as JSON."""

    @property
    def type(self) -> str:
        return str(self.schema.get("type"))

    @property
    def title(self) -> str:
        return str(self.schema.get("title") or self.name)

    @property
    def description(self) -> str:
        return str(self.schema.get("description") or "")

    @property
    def default(self) -> object:
        return self.schema.get("default")

    @property
    def default_text(self) -> str:
        return "" if self.default is None else self._as_text(self.default)

    @property
    def choices(self) -> dict[str, str]:
        """The title of each allowed value, or of each allowed item of a list, by its text."""
        schema = as_object(self.schema.get("items")) or self.schema
        if options := as_list(schema.get("oneOf") or schema.get("anyOf")):
            named = (each for each in options if "const" in as_object(each))
            return {str(each["const"]): str(each.get("title", each["const"])) for each in named}
        values = list(map(self._as_text, as_list(schema.get("enum"))))
        titles = dict(zip(values, map(str, as_list(schema.get("enumNames"))), strict=False))
        return {value: titles.get(value, value) for value in values}

    def value_of(self, text: str) -> object:
        """Converts typed text. What doesn't fit stays text, for the schema's check to report."""
        if self.type == "string":
            return text
        if self.type == "boolean":
            return TRUTHS.get(text.strip().lower(), text)
        if self.type == "array" and self.uses_commas:
            return split_names(text)
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            if self.type in ("array", "object"):
                raise InvalidInput(f"{self.name} is not JSON: {error}.") from None
            return text
        # If the field also allows text, convert only to an allowed type, and lose no digit.
        allowed = _allowed_types(self.schema)
        is_rounded = isinstance(value, float) and repr(value) != text
        fits = not (is_rounded or allowed.isdisjoint(JSON_TYPES.get(type(value), ())))
        return text if "string" in allowed and not fits else value

    def _as_text(self, value: object) -> str:
        if self.uses_commas and isinstance(value, list):
            return ", ".join(map(str, value))
        if isinstance(value, str) and (self.type == "string" or self.uses_commas):
            return value
        return json.dumps(value, ensure_ascii=False)


def fields_of(question: Approval) -> list[FormField]:
    """The fields of another server's question. MCP allows only scalars and lists of choices."""
    schema = question.input_schema or {}
    required = as_list(schema.get("required"))
    return [
        FormField(name, {"type": "string"} | as_object(field), name in required, uses_commas=True)
        for name, field in as_object(schema.get("properties")).items()
    ]


def reply_from(question: Approval, typed: Mapping[str, str]) -> JsonObject | None:
    """Builds the reply from the fields that were filled in. None if the question has no form."""
    if question.input_schema is None:
        return None
    fields = fields_of(question)
    return {each.name: each.value_of(typed[each.name]) for each in fields if typed.get(each.name)}


def _allowed_types(schema: JsonObject) -> set[str]:
    own = as_list(schema.get("type")) or [schema.get("type")]
    options = map(as_object, as_list(schema.get("anyOf")))
    return set(map(str, own)).union(*map(_allowed_types, options))
