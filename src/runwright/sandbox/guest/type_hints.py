"""Describes standard types as JSON Schema, and reads JSON data as those types.

It follows pydantic's rules without importing pydantic, which takes several times as long as a call
and which the user's Python may lack.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import functools
import json
import pathlib
import re
import sys
import types
import typing
import uuid
from collections import abc
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from .values import as_json

Schema = dict[str, Any]

# The tool's module. It is not `__main__`, so that a file which is also a script doesn't run twice.
MODULE = "saved_tool"
SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
DICTS = (dict, abc.Mapping, abc.MutableMapping)
# Each type that is given as a JSON list, with the class of the value that `main` gets.
LISTS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.Iterable, abc.Collection), list),
    tuple: tuple,
    set: set,
    frozenset: frozenset,
    abc.Set: frozenset,
}
DAY, CLOCK = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d.*"
# Each type that is given as text, with its format and a pattern for its usual spelling.
TEXTS: dict[Any, tuple[str, str]] = {
    datetime.date: ("date", DAY),
    datetime.time: ("time", CLOCK),
    datetime.datetime: ("date-time", f"{DAY}.{CLOCK}"),
    decimal.Decimal: ("decimal", ".*"),
    pathlib.Path: ("path", ".*"),
    uuid.UUID: ("uuid", ".*"),
}
CONSTRAINT_PACKAGES = ("pydantic", "annotated_types")
# How closely a value fits a type. The levels are those by which pydantic chooses in a union.
LOOSE, CONVERTED, EXACT = range(3)

hints_of = functools.cache(functools.partial(typing.get_type_hints, include_extras=True))


class Unsupported(Exception):
    """A signature or an argument that doesn't fit. The message is for the user, as it stands."""


class Mismatch(Exception):
    """A value that doesn't fit its type. `path` has the keys and indexes that lead to it."""

    def __init__(self, message: str, *path: Any) -> None:
        super().__init__(message)
        self.path = path

    @property
    def placed(self) -> str:
        return f"{'.'.join(map(str, self.path)):.200}: {self}" if self.path else str(self)

    @classmethod
    def of_all(cls, errors: list[Mismatch]) -> Mismatch:
        """Joins the reasons why a value fits no type of a union, leaving out the shallow ones."""
        deep = [each for each in errors if each.path] or errors
        return deep[0] if len(deep) == 1 else cls("; ".join(each.placed for each in deep)[:1000])


class Match(NamedTuple):
    value: Any
    closeness: int = EXACT
    fields: int | None = None
    """How many fields of dataclasses and TypedDicts were given. None if it has no such part."""


class Schemas:
    """Builds a type's schema, and notes the parts of it that `read` can't check."""

    def __init__(self) -> None:
        self.for_pydantic: list[str] = []
        """The names of the types and constraints that only pydantic can check."""
        self.unknown_notes: list[str] = []
        """The names of the objects in `Annotated` that nothing here understands."""
        self._open: list[Any] = []

    def of(self, hint: Any) -> Schema:
        kind, parts = _split(hint)
        if hint in self._open and (_is_record(kind) or not typing.get_origin(hint)):
            # The type contains itself. `read` checks the deeper levels.
            return {"type": "object"} if _is_record(kind) else {}
        self._open.append(hint)
        schema = self._of(kind, parts)
        self._open.pop()
        return schema

    def note(self, note: Any) -> None:
        """Records a constraint from `Annotated`, or a default such as `Field(...)`."""
        if _is_for_pydantic(note):
            self._leave_to_pydantic(type(note))
        else:
            self.unknown_notes.append(type(note).__name__)

    def _of(self, kind: Any, parts: tuple[Any, ...]) -> Schema:
        if kind is typing.Annotated:
            for note in parts[1:]:
                if not description_in([note]):
                    self.note(note)
            return self.of(parts[0]) | description_in(parts[1:])
        if kind in UNIONS:
            return {"anyOf": [self.of(part) for part in parts]}
        if kind is typing.Literal or isinstance(kind, enum.EnumMeta):
            values = as_json(_choices(kind, parts))
            names = {SCALARS.get(type(value)) for value in values}
            has_one_type = len(names) == 1 and all(names)
            return {"enum": values} | ({"type": names.pop()} if has_one_type else {})
        if _is_fixed_tuple(kind, parts):
            size = {"minItems": len(parts), "maxItems": len(parts)}
            return {"type": "array", "prefixItems": [self.of(part) for part in parts], **size}
        if kind in LISTS:
            return {"type": "array", "items": self.of(parts[0] if parts else Any)}
        if kind in DICTS:
            keys, values = map(self.of, parts or (Any, Any))
            if keys.get("type") in ("array", "object"):
                raise Unsupported("A key in JSON is text. Use str keys, or a list of pairs.")
            return {"type": "object", "additionalProperties": values or True}
        return {} if kind in (Any, object) else self._of_class(kind)

    def _of_class(self, kind: Any) -> Schema:
        if kind in SCALARS:
            return {"type": SCALARS[kind]}
        if kind in TEXTS:
            json_type = ["string", "number"] if kind is decimal.Decimal else "string"
            return {"type": json_type, "format": TEXTS[kind][0]}
        if kind in (bytes, bytearray):
            raise Unsupported("JSON has no bytes. Use str, and encode or decode it in main.")
        if kind is type or getattr(kind, "_name", None) == "Unpack":
            raise Unsupported("It can't be a class or Unpack. Name each parameter and its type.")
        if not _is_record(kind) or any("pydantic" in name for name in dir(kind)):
            return self._leave_to_pydantic(kind)
        defaults = [each.default for each in getattr(kind, "__dataclass_fields__", {}).values()]
        if any(map(_is_for_pydantic, [*defaults, *vars(kind).values()])):  # A Field or validator.
            self._leave_to_pydantic(kind)
        hints, required = _fields(kind)
        properties = {name: self.of(hint) for name, hint in hints.items()}
        closed = {"required": required, "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    def _leave_to_pydantic(self, kind: Any) -> Schema:
        self.for_pydantic.append(str(getattr(kind, "__name__", kind)))
        return {}


def evaluated(hint: Any, namespace: dict[str, Any] | None = None) -> Any:
    """Evaluates the parts of an annotation that are text, by default in the tool's module."""
    carrier = types.SimpleNamespace(__annotations__={"hint": hint})
    namespace = namespace or vars(sys.modules[MODULE])
    return typing.get_type_hints(carrier, namespace, include_extras=True)["hint"]


def description_in(notes: Iterable[Any]) -> Schema:
    """Finds a description in `Annotated`: text, a `Doc`, or a `Field` that has nothing else."""
    texts = [
        note.description
        if [*getattr(note, "_attributes_set", ())] == ["description"] and not note.metadata
        else getattr(note, "documentation", note)
        for note in notes
    ]
    return next(({"description": text} for text in texts[::-1] if isinstance(text, str)), {})


def read(value: Any, hint: Any) -> Match:
    """Converts JSON data to the type. Raises `Mismatch` if it doesn't fit."""
    kind, parts = _split(hint)
    if kind is type(value) and kind in SCALARS:
        return Match(value, CONVERTED if kind is str else EXACT)
    if kind is typing.Annotated:
        return read(value, parts[0])
    if kind in UNIONS:
        return _read_union(value, parts)
    if kind is typing.Literal or isinstance(kind, enum.EnumMeta):
        return _read_choice(value, _choices(kind, parts), EXACT if parts else LOOSE)
    if kind in (Any, object):
        return Match(value, CONVERTED)
    try:
        if kind in LISTS and isinstance(value, list):
            return _read_list(value, kind, parts)
        if kind in DICTS and isinstance(value, dict):
            return _read_dict(value, *(parts or (Any, Any)))
        if _is_record(kind) and isinstance(value, dict):
            return _read_record(value, kind)
        return _read_scalar(value, kind)
    except (ValueError, TypeError, ArithmeticError, AssertionError) as error:
        raise Mismatch(str(error) or type(error).__name__) from None


def read_at(place: Any, value: Any, hint: Any) -> Match:
    """Reads one part of a value, and adds its key or index to the path of a `Mismatch`."""
    try:
        return read(value, hint)
    except Mismatch as error:
        raise Mismatch(str(error), place, *error.path) from None


def _read_scalar(value: Any, kind: Any) -> Match:
    given = type(value)
    if (kind, given) == (float, int):
        return Match(float(value), CONVERTED)
    if (kind, given) == (int, float) and value.is_integer():
        return Match(int(value), LOOSE)
    if kind is decimal.Decimal and given in (str, int, float):
        with suppress(decimal.InvalidOperation):
            if (number := decimal.Decimal(str(value))).is_finite():
                return Match(number, CONVERTED)
    elif kind in TEXTS and given is str:
        parsed = kind.fromisoformat(_iso(value)) if hasattr(kind, "isoformat") else kind(value)
        closeness = EXACT if kind is uuid.UUID else CONVERTED
        return Match(parsed, closeness if re.match(TEXTS[kind][1], value) else LOOSE)
    raise Mismatch(f"{value!r:.60} is not of type {kind.__name__}")


def _iso(text: str) -> str:
    """Respells ISO 8601 for Python 3.9, which needs six decimals and knows no `Z` or `+0100`."""
    if ":" not in text:
        return text
    text = re.sub(r"(:\d\d)[.,](\d+)", lambda found: f"{found[1]}.{found[2]:0<6.6}", text)
    return re.sub(r"(:[\d.]+[+-]\d\d)(\d\d)$", r"\1:\2", re.sub("[Zz]$", "+00:00", text))


def _read_choice(value: Any, choices: list[Any], closeness: int) -> Match:
    plain = as_json(choices)
    for choice, each in zip(choices, plain):
        if each == value and isinstance(each, bool) == isinstance(value, bool):
            return Match(choice, closeness)
    raise Mismatch(f"{value!r:.60} is not one of {plain!r:.200}")


def _read_list(value: list[Any], kind: Any, parts: tuple[Any, ...]) -> Match:
    hints = parts if _is_fixed_tuple(kind, parts) else (parts[:1] or (Any,)) * len(value)
    if len(hints) != len(value):
        raise Mismatch(f"It takes {len(hints)} items, not {len(value)}")
    items = [read_at(index, *pair) for index, pair in enumerate(zip(value, hints))]
    built = LISTS[kind](item.value for item in items)
    return _joined(Match(built, EXACT if LISTS[kind] is list else CONVERTED), items)


def _read_dict(value: dict[str, Any], key_hint: Any, item_hint: Any) -> Match:
    keys = [_read_key(key, key_hint) for key in value]
    items = [read_at(key, item, item_hint) for key, item in value.items()]
    built = {key.value: item.value for key, item in zip(keys, items)}
    if len(built) < len(value):
        raise Mismatch("Two of its keys stand for the same value")
    return _joined(Match(built), keys + items)


def _read_key(text: str, hint: Any) -> Match:
    """Reads a key of an object. JSON has only text keys, so `"1"` may stand for a number."""
    try:
        return read_at(text, text, hint)
    except Mismatch as error:
        try:
            value = int(text) if text.isdecimal() else json.loads(text)
        except ValueError:
            raise error from None
    return Match(read_at(text, value, hint).value, LOOSE)


def _read_record(value: dict[str, Any], kind: Any) -> Match:
    hints, required = _fields(kind)
    if unknown := [name for name in value if name not in hints]:
        raise Mismatch(f"{kind.__name__} has only the fields {', '.join(hints)}", unknown[0])
    if missing := [name for name in required if name not in value]:
        raise Mismatch(f"{kind.__name__} needs this field", missing[0])
    items = {name: read_at(name, value[name], hints[name]) for name in hints if name in value}
    built = kind(**{name: item.value for name, item in items.items()})
    closeness = CONVERTED if dataclasses.is_dataclass(kind) else EXACT
    return _joined(Match(built, closeness, len(value)), list(items.values()))


def _read_union(value: Any, hints: tuple[Any, ...]) -> Match:
    """Takes the type that uses the most fields, then the closest, then the first."""
    best, errors = None, []
    for hint in hints:
        try:
            match = read(value, hint)
        except Mismatch as error:
            errors.append(error)
            continue
        if best and best.fields is not None and match.fields not in (None, best.fields):
            best = max(best, match, key=lambda each: each.fields or 0)
        elif not best or match.closeness > best.closeness:
            best = match
        if best.closeness == EXACT and best.fields is None:
            break
    if not best:
        raise Mismatch.of_all(errors)
    return best


def _joined(whole: Match, parts: list[Match]) -> Match:
    counts = [each.fields for each in (whole, *parts) if each.fields is not None]
    closeness = min(each.closeness for each in (whole, *parts))
    return Match(whole.value, closeness, sum(counts) if counts else None)


def _split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """Returns a type's origin and arguments, behind any alias, `NewType`, `Final` or `Required`."""
    if type(hint) is type:
        return hint, ()
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Annotated:
        return kind, parts
    if isinstance(hint, (str, typing.ForwardRef)):  # An alias that contains itself leaves these.
        return _split(evaluated(hint))
    if inner := getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None):
        return _split(inner)
    if getattr(kind, "_name", None) in ("Required", "NotRequired", "ReadOnly", "Final") and parts:
        return _split(parts[0])
    return type(None) if kind is None else kind, parts


@functools.cache
def _fields(record: Any) -> tuple[dict[str, Any], list[str]]:
    """Returns the types of the fields that can be given, and the names of the required ones."""
    hints = hints_of(record)
    if dataclasses.is_dataclass(record):
        fields = [each for each in dataclasses.fields(record) if each.init]
        unset = dataclasses.MISSING
        required = [each.name for each in fields if each.default is each.default_factory is unset]
        passed = {name: hint for name, hint in hints.items() if type(hint) is dataclasses.InitVar}
        return {each.name: hints[each.name] for each in fields} | passed, required
    return hints, [name for name, hint in hints.items() if _is_required(record, name, hint)]


def _is_required(record: Any, name: str, hint: Any) -> bool:
    """Whether a TypedDict needs the field.

    `__required_keys__` misses marks in string annotations.
    """
    mark = getattr(typing.get_origin(hint), "_name", None)
    if typing.get_origin(hint) is typing.Annotated or mark == "ReadOnly":
        return _is_required(record, name, typing.get_args(hint)[0])
    return mark == "Required" or (mark != "NotRequired" and name in record.__required_keys__)


def _choices(kind: Any, parts: tuple[Any, ...]) -> list[Any]:
    """Returns the values of a `Literal`, or the members of an Enum."""
    return list(parts or kind)


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__")


def _is_fixed_tuple(kind: Any, parts: tuple[Any, ...]) -> bool:
    return kind is tuple and bool(parts) and parts[-1] is not ...


def _is_for_pydantic(note: Any) -> bool:
    classes = (note if isinstance(note, type) else type(note)).__mro__
    is_theirs = any(each.__module__.startswith(CONSTRAINT_PACKAGES) for each in classes)
    return is_theirs or hasattr(note, "__get_pydantic_core_schema__")
