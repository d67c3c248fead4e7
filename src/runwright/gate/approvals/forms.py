"""Reads what a person types: arguments as JSON, and the fields of a form for a JSON Schema.

The page, the terminal's prompt and a host's dialog all get their fields from here. A value arrives
as it was typed, or else is refused with the name of its field.
"""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import NoReturn

from runwright.errors import InvalidInput
from runwright.gate.approvals.records import Approval
from runwright.json_values import JsonObject, as_list, as_object, referenced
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
SHAPES = {
    "array": "a JSON list",
    "object": "a JSON object",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
}
NUMBER = re.compile(r"[+-]?(\d{1,400}(\.\d{0,400})?|\.\d{1,400})([eE][+-]?\d{1,3})?", re.ASCII)
MOST_OPTIONS = 1000
"""References can lead in a circle, so only this many parts of a union are read."""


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
        given = parse_json(text.removeprefix("\ufeff") if isinstance(text, str) else decode(text))
    except (NotJson, UnicodeError) as error:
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


class NotJson(ValueError):
    """A text is no JSON at all."""


def parse_json(text: str, name: str = "", schema: object = None, root: object = None) -> object:
    """Parses JSON without changing a value. `name` and `schema` are those of the whole value.

    Raises `NotJson` if it is no JSON, and `InvalidInput` if a part of it would be lost.
    """
    hooks = {"parse_float": _Fraction, "parse_constant": _not_json, "object_pairs_hook": _unique}
    try:
        return _exact(json.loads(text, **hooks), name, [schema], root)  # type: ignore[arg-type]
    except InvalidInput:
        raise
    except (ValueError, RecursionError) as error:
        raise NotJson(str(error)) from None


@dataclass(frozen=True)
class FormField:
    """One property of a JSON Schema, as a field into which a person types text."""

    name: str
    schema: JsonObject
    is_required: bool = False
    root: JsonObject | None = None
    """The schema in which references are looked up."""
    uses_commas: bool = False
    """Whether a list is typed with commas between its items. Otherwise it is typed as JSON."""

    @cached_property
    def types(self) -> set[str]:
        """The JSON types that it allows. It has `any` if the schema names none."""
        return _types(self._options)

    @property
    def type(self) -> str:
        """Its only type apart from null, or else `any`."""
        named = self.types - {"null"}
        named -= {"integer"} if "number" in named else set()
        return named.pop() if len(named) == 1 else "any"

    @property
    def title(self) -> str:
        return str(self.schema.get("title") or self.name)

    @property
    def description(self) -> str:
        return str(self.schema.get("description") or "")

    @property
    def format(self) -> str:
        """The format of its text, such as `date`, if all that it allows have the same."""
        named = {str(each.get("format", "")) for each in self._values}
        return named.pop() if len(named) == 1 else ""

    @property
    def default(self) -> object:
        return self.schema.get("default")

    @property
    def default_text(self) -> str:
        return "" if self.default is None else self.text_of(self.default)

    @property
    def choices(self) -> dict[str, str]:
        """The title of each allowed value, or of each allowed item of a list, by its text."""
        return {text: title for text, (_, title) in self._choices.items()}

    def text_of(self, value: object) -> str:
        """Returns what a person would type for a value."""
        if self.uses_commas and isinstance(value, list):
            return ", ".join(map(str, value))
        for text, (choice, _) in self._choices.items():
            if (type(choice), choice) == (type(value), value):
                return text
        is_text = "string" in self.types
        if isinstance(value, str) and (is_text or not (self.types == {"any"} and _is_json(value))):
            return value
        return "" if value is None and is_text else json.dumps(value, ensure_ascii=False)

    def value_of(self, text: str) -> object:
        """Converts typed text. Raises `InvalidInput` if it is of no type that the field takes."""
        if self.type == "array" and self.uses_commas:
            return split_names(text)
        if text in self._choices:
            return self._choices[text][0]
        if self.format == "decimal":
            return None if text == "null" and "null" in self.types else self._digits(text)
        if "string" in self.types or "any" in self.types:
            return self._text_or_json(text)
        return self._converted(text)

    def _converted(self, text: str) -> object:
        """Converts the text of a field that takes no text."""
        word = text.strip().lower()
        if "null" in self.types and word in ("null", "none"):
            return None
        if "boolean" in self.types and word in TRUTHS:
            return TRUTHS[word]
        if self.types & {"integer", "number"} and NUMBER.fullmatch(word):
            if "number" in self.types and not word.lstrip("+-").isdecimal():
                return _float(word, self.name)
            if (number := Decimal(word)) == int(number):
                return int(number)
        elif self.types & {"array", "object"}:
            try:
                value = parse_json(text, self.name, self.schema, self.root)
            except NotJson as error:
                raise InvalidInput(f"{self.name} is not JSON: {error}.") from None
            if self._allows(value):
                return value
        raise self._refusal(
            text, " or ".join(SHAPES[each] for each in SHAPES if each in self.types)
        )

    @cached_property
    def _options(self) -> list[JsonObject]:
        return _options([self.schema], self.root)

    @property
    def _values(self) -> list[JsonObject]:
        return [each for each in self._options if each.get("type") != "null"]

    @cached_property
    def _choices(self) -> dict[str, tuple[object, str]]:
        options = self._values
        if self.type == "array" and self.uses_commas:
            options = _options([each.get("items") for each in options], self.root)
        titled: list[tuple[object, object]] = []
        for each in options:
            if "const" in each:
                titled.append((each["const"], each.get("title") if options[1:] else None))
            elif values := as_list(each.get("enum")):
                names = dict(enumerate(as_list(each.get("enumNames"))))
                titled += [(value, names.get(at)) for at, value in enumerate(values)]
            else:
                return {}
        # Text is quoted only where it could be taken for another choice, or for none.
        is_plain = all(value and isinstance(value, str) for value, _ in titled)
        texts = [str(v) if is_plain else json.dumps(v, ensure_ascii=False) for v, _ in titled]
        pairs = zip(texts, titled, strict=True)
        return {text: (value, str(title or text)) for text, (value, title) in pairs}

    def _text_or_json(self, text: str) -> object:
        """Returns the text itself, unless it is JSON for another type that the field takes."""
        try:
            if "string" in self.types:
                value = json.loads(text)
                # A number such as 12.50 would lose its spelling.
                is_exact = isinstance(value, list | dict) or json.dumps(value) == text
                if value is None or not (is_exact and self._allows(value)):
                    return text
        except (ValueError, RecursionError):
            return text
        with contextlib.suppress(NotJson):
            return parse_json(text, self.name, self.schema, self.root)
        return text

    def _digits(self, text: str) -> str:
        if not NUMBER.fullmatch(text.strip()):
            raise self._refusal(text, SHAPES["number"])
        return text.strip()

    def _allows(self, value: object) -> bool:
        return not self.types.isdisjoint(JSON_TYPES.get(type(value), ()))

    def _refusal(self, text: str, shape: str) -> InvalidInput:
        return InvalidInput(f"{self.name} must be {shape or 'left empty'}, not {text[:60]!r}.")


def read_fields(schema: JsonObject, *, uses_commas: bool = False) -> list[FormField]:
    required = as_list(schema.get("required"))
    return [
        FormField(name, as_object(field), name in required, schema, uses_commas)
        for name, field in as_object(schema.get("properties")).items()
    ]


def fields_of(question: Approval) -> list[FormField]:
    """The fields of another server's question. MCP allows only scalars and lists of choices."""
    schema = question.input_schema or {}
    named = as_object(schema.get("properties")).items()
    typed = {name: {"type": "string"} | as_object(field) for name, field in named}
    return read_fields(schema | {"properties": typed}, uses_commas=True)


def reply_from(question: Approval, typed: Mapping[str, str]) -> JsonObject | None:
    """Builds the reply from the fields that were filled in. None if the question has no form."""
    if question.input_schema is None:
        return None
    fields = fields_of(question)
    return {each.name: each.value_of(typed[each.name]) for each in fields if typed.get(each.name)}


def _options(schemas: list[object], root: object) -> list[JsonObject]:
    """Lists the alternatives that some schemas allow, behind their references and unions."""
    left = [as_object(each) for each in schemas]
    found: list[JsonObject] = []
    for _ in range(MOST_OPTIONS):
        if not left:
            return found
        node = dict(left.pop(0))
        if isinstance(reference := node.pop("$ref", None), str):
            parts = [referenced(root, reference)]
        elif not (parts := as_list(node.pop("anyOf", None) or node.pop("oneOf", None))):
            parts = as_list(node.pop("allOf", None))[:1]
        left[:0] = [node | {"title": None} | as_object(each) for each in parts]
        found += [] if parts else [node]
    return [{}]


def _types(options: list[JsonObject]) -> set[str]:
    named = (as_list(each.get("type")) or [each.get("type", "any")] for each in options)
    return {str(name) for names in named for name in names}


class _Fraction(str):
    """The text of a JSON number that is no integer."""


def _exact(value: object, place: str, schemas: list[object], root: object) -> object:
    """Converts the fractions in parsed JSON. One that may be text stays so, if a float differs."""
    if not isinstance(value, _Fraction | list | dict):
        return value
    options = _options(schemas, root)
    if isinstance(value, _Fraction):
        is_kept = {"string", "number"} <= _types(options) and repr(float(value)) != value
        return str(value) if is_kept else _float(value, place)

    def inside(key: str | int, item: object) -> object:
        parts = [each for option in options if (each := _part(option, key))]
        return _exact(item, f"{place}.{key}" if place else str(key), parts, root)

    if isinstance(value, list):
        return [inside(at, item) for at, item in enumerate(value)]
    return {key: inside(key, item) for key, item in value.items()}


def _part(schema: JsonObject, key: str | int) -> object:
    """Returns the schema of a list's item, or of an object's member."""
    if isinstance(key, str):
        return as_object(schema.get("properties")).get(key, schema.get("additionalProperties"))
    places = as_list(schema.get("prefixItems"))
    return places[key] if key < len(places) else schema.get("items")


def _float(text: str, place: str) -> float:
    number = float(text)
    # Many programs print a float with 17 digits, which is the same number.
    exact = (Decimal(repr(number)), Decimal(f"{number:.17g}"))
    if not NUMBER.fullmatch(text) or Decimal(text) not in exact:
        raise InvalidInput(
            f"{place[:100] or 'The number'} would be sent as {number!r}, not {text[:60]}, since a "
            "number has about 16 digits. Type fewer, or put it in quotes if it may be text."
        )
    return number


def _unique(pairs: list[tuple[str, object]]) -> JsonObject:
    if len(members := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidInput(f"{name[:100]!r} is given twice. Delete one of the two.")
    return members


def _not_json(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
