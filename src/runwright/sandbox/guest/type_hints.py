"""A function's annotations as JSON Schema, and JSON data as the types that they name.

It uses the standard library alone: importing pydantic takes far longer than a call, and the user's
Python may lack it.
"""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import inspect
import json
import pathlib
import types
import typing
import uuid
from collections import abc
from collections.abc import Callable
from typing import Any

from .values import encode

Schema = dict[str, Any]

SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))
LISTS = (list, tuple, set, frozenset, abc.Sequence, abc.Iterable, abc.Collection, abc.Set)
DICTS = (dict, abc.Mapping, abc.MutableMapping)
# What is given as text: its format, and how it is read.
TEXTS: dict[Any, tuple[str, Callable[[Any], Any]]] = {
    datetime.date: ("date", datetime.date.fromisoformat),
    datetime.time: ("time", datetime.time.fromisoformat),
    datetime.datetime: (
        "date-time",
        lambda text: datetime.datetime.fromisoformat(text.replace("Z", "+00:00")),
    ),
    decimal.Decimal: ("decimal", lambda text: decimal.Decimal(str(text))),
    pathlib.Path: ("path", pathlib.Path),
    uuid.UUID: ("uuid", uuid.UUID),
}
# The attributes of pydantic's and annotated-types' constraints.
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
LENGTHS = {"string": "Length", "array": "Items", "object": "Properties"}


class Unsupported(Exception):
    """A signature or an argument that doesn't fit. The message is for the user, as it stands."""


def hints_of(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner, include_extras=True)
    except (NameError, TypeError) as error:
        raise Unsupported(f"The annotations of {owner.__name__} can't be read: {error}.") from None


def describe(function: Callable[..., Any]) -> tuple[Schema, Schema | None]:
    """The schemas of its arguments, and of its result if that has one."""
    hints, schemas = hints_of(function), _Schemas()
    schema: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise Unsupported(f"main gets its arguments by name, so {name} can't be positional.")
        default = parameter.default
        plain_default = type(default) if type(default) in (str, bool, int, float) else Any
        try:
            field = schemas.of(hints.get(name, plain_default))
        except Unsupported as error:
            raise Unsupported(f"The parameter {name}: {error}") from None
        if parameter.kind is parameter.VAR_KEYWORD:
            schema["additionalProperties"] = field or True
        elif default is parameter.empty:
            schema["properties"][name] = field
            schema.setdefault("required", []).append(name)
        elif hasattr(default, "default_factory") and hasattr(default, "metadata"):
            raise Unsupported(f"Write the parameter {name} as Annotated[TYPE, Field(...)].")
        else:
            schema["properties"][name] = field | {"default": _as_json(default)}
    results = _Schemas()
    try:
        returned = results.with_definitions(results.of(hints.get("return", Any)))
    except Unsupported:  # Such as a table, which becomes JSON in a way of its own.
        returned = {}
    return schemas.with_definitions(schema), returned or None


def converted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    hints, result = hints_of(function), {}
    for name, value in arguments.items():
        try:
            result[name] = _convert(value, hints.get(name, Any))
        except (ValueError, TypeError, ArithmeticError) as error:
            raise Unsupported(f"Bad argument {name}: {error}") from None
    return result


class _Schemas:
    def __init__(self) -> None:
        self._definitions: Schema = {}
        self._open: list[type] = []

    def with_definitions(self, schema: Schema) -> Schema:
        return schema | {"$defs": self._definitions} if self._definitions else schema

    def of(self, hint: Any) -> Schema:
        kind, parts = _split(hint)
        if kind is typing.Annotated:
            return _constrained(self.of(parts[0]), parts[1:])
        if kind in UNIONS:
            return {"anyOf": [self.of(part) for part in parts]}
        if kind is typing.Literal or _is_enum(kind):
            return _choices(_as_json(list(parts or kind)))
        if kind is tuple and parts and parts[-1] is not ...:
            size = {"minItems": len(parts), "maxItems": len(parts)}
            return {"type": "array", "prefixItems": [self.of(part) for part in parts], **size}
        if kind in LISTS:
            return {"type": "array", "items": self.of(parts[0] if parts else Any)}
        if kind in DICTS:
            values = self.of(parts[-1] if parts else Any)
            return {"type": "object", "additionalProperties": values or True}
        return {} if kind in (Any, object) else self._of_class(kind)

    def _of_class(self, kind: Any) -> Schema:
        if kind in SCALARS:
            return {"type": SCALARS[kind]}
        if kind in TEXTS:
            json_type = ["string", "number"] if kind is decimal.Decimal else "string"
            return {"type": json_type, "format": TEXTS[kind][0]}
        if hasattr(kind, "model_json_schema"):
            schema: Schema = kind.model_json_schema()
            self._definitions.update(schema.pop("$defs", {}))
            return schema
        if not _is_record(kind):
            raise Unsupported(
                f"JSON can't stand for {getattr(kind, '__name__', kind)}. Use str, int, float, "
                "bool, list, dict, Literal, a date, an Enum, a dataclass or a TypedDict."
            )
        if kind in self._open:
            return {"type": "object"}
        self._open.append(kind)
        properties = {name: self.of(hint) for name, hint in hints_of(kind).items()}
        self._open.pop()
        closed = {"required": _required(kind), "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}


def _convert(value: Any, hint: Any) -> Any:
    kind, parts = _split(hint)
    if value is None or kind is typing.Annotated:
        return value if value is None else _convert(value, parts[0])
    if kind in UNIONS:
        return _convert_to_one_of(value, parts)
    if kind in LISTS and isinstance(value, list):
        is_fixed = kind is tuple and parts and parts[-1] is not ...
        hints = parts if is_fixed else [parts[0] if parts else Any] * len(value)
        items = [_convert(item, each) for item, each in zip(value, hints)]
        return kind(items) if kind in (tuple, set, frozenset) else items
    if kind in DICTS and isinstance(value, dict):
        keys, values = parts or (Any, Any)
        return {_convert(key, keys): _convert(item, values) for key, item in value.items()}
    if kind in TEXTS:
        return TEXTS[kind][1](value)
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    if _is_record(kind) and isinstance(value, dict):
        fields = hints_of(kind)
        return kind(**{name: _convert(item, fields.get(name, Any)) for name, item in value.items()})
    return kind(value) if kind is int or _is_enum(kind) else value


def _convert_to_one_of(value: Any, hints: tuple[Any, ...]) -> Any:
    if type(value) in hints:
        return value
    problem: Exception | None = None
    for hint in hints:
        schema = _Schemas().of(hint)
        if _json_types(value) & {*_listed(schema.get("type", _json_types(value)))}:
            try:
                return _convert(value, hint)
            except (ValueError, TypeError, ArithmeticError) as error:
                problem = error
    if problem:
        raise problem
    return value


def _split(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """Its origin and arguments, seen through aliases and the markers of a TypedDict."""
    if inner := getattr(hint, "__supertype__", None) or getattr(hint, "__value__", None):
        return _split(inner)
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if getattr(kind, "_name", None) in ("Required", "NotRequired", "ReadOnly"):
        return _split(parts[0])
    return type(None) if kind is None else kind, parts


def _constrained(schema: Schema, notes: tuple[Any, ...]) -> Schema:
    """From `Annotated[int, "A description"]` and `Annotated[int, Field(ge=1)]`."""
    schema = dict(schema)
    for note in notes:
        if description := note if isinstance(note, str) else getattr(note, "description", None):
            schema["description"] = description
        schema = _constrained(schema, tuple(getattr(note, "metadata", ())))
        keywords = dict(BOUNDS)
        if unit := LENGTHS.get(str(schema.get("type"))):
            keywords.update(min_length=f"min{unit}", max_length=f"max{unit}")
        for attribute, keyword in keywords.items():
            if isinstance(bound := getattr(note, attribute, None), (int, float)):
                schema[keyword] = bound
    return schema


def _choices(values: list[Any]) -> Schema:
    kinds = {SCALARS.get(type(value)) for value in values}
    return {"enum": values} | ({"type": kinds.pop()} if len(kinds) == 1 and all(kinds) else {})


def _required(record: Any) -> list[str]:
    if dataclasses.is_dataclass(record):
        unset = dataclasses.MISSING
        fields = dataclasses.fields(record)
        return [each.name for each in fields if each.default is each.default_factory is unset]
    marks = {name: str(typing.get_origin(hint)) for name, hint in hints_of(record).items()}
    return [
        name
        for name, mark in marks.items()
        if mark.endswith(".Required")
        or (name in record.__required_keys__ and not mark.endswith(".NotRequired"))
    ]


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "__required_keys__")


def _is_enum(kind: Any) -> bool:
    return isinstance(kind, enum.EnumMeta)


def _json_types(value: Any) -> set[str]:
    name = {**SCALARS, list: "array", dict: "object"}[type(value)]
    return {name, "number"} if name == "integer" else {name}


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _as_json(value: Any) -> Any:
    return json.loads(encode({"value": value}))["value"]
