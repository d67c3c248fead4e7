"""Writes a JSON Schema as a Python signature. Its untrusted text enters only through `repr`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runwright.json_values import JsonObject, as_list, as_object, referenced
from runwright.names import python_names
from runwright.tools.source import Tool

MAX_DEPTH = 6
MAX_CHOICES = 24
MAX_PARTS = 120
"""References can make a small schema stand for a huge type, so the rest becomes `Any`."""
OPEN_KEYWORDS = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")


@dataclass(frozen=True)
class Parameter:
    name: str
    identifier: str
    declaration: str
    description: str


def parameters(tool: Tool) -> list[Parameter]:
    """Returns the tool's parameters, the required ones first."""
    schema = tool.input_schema
    properties, required = fields_of(schema)
    identifiers = python_names(properties)
    found = []
    for name in sorted(properties, key=lambda name: name not in required):
        field = as_object(properties[name])
        declaration = f"{identifiers[name]}: {TypeWriter(schema).of(field)}"
        if name not in required:
            default = field.get("default")
            declaration += f" = {default if _is_literal(default) else None!r}"
        found.append(
            Parameter(name, identifiers[name], declaration, str(field.get("description") or ""))
        )
    return found


def signature(function: str, tool: Tool) -> str:
    listed = parameters(tool)
    declarations = [parameter.declaration for parameter in listed]
    if is_open(tool.input_schema):
        taken = [parameter.identifier for parameter in listed]
        declarations.append(f"**{python_names(['more'], taken)['more']}")
    text = f"{function}({', '.join(declarations)})"
    return text + (returning(stated_result(tool)) if tool.output_schema else "")


def stated_result(tool: Tool) -> str:
    """Returns the type that the tool states for its result's `data`."""
    return TypeWriter(tool.output_schema or {}).of(tool.output_schema)


def returning(data: str) -> str:
    return f" -> {{'data': {data}}}"


def is_open(schema: JsonObject) -> bool:
    """Says whether an object may have other fields than those that its schema names."""
    names_fields = "properties" in schema or "additionalProperties" in schema
    return not names_fields or any(schema.get(each, False) is not False for each in OPEN_KEYWORDS)


class TypeWriter:
    """Writes the types in one schema. An object reads `{'name': str, 'optional?': int}`."""

    ANY = "Any"
    SCALARS: Mapping[str, str] = {
        "string": "str",
        "integer": "int",
        "number": "float",
        "boolean": "bool",
        "null": "None",
    }

    def __init__(self, root: JsonObject) -> None:
        self._root = root
        self._parts = 0

    def of(self, schema: Any, depth: int = 0) -> str:
        self._parts += 1
        if not isinstance(schema, dict) or depth > MAX_DEPTH or self._parts > MAX_PARTS:
            return self.ANY
        if isinstance(reference := schema.get("$ref"), str):
            is_inside = reference.startswith("#")
            return self.of(referenced(self._root, reference), depth + 1) if is_inside else self.ANY
        choices = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
        if 0 < len(choices) <= MAX_CHOICES and all(map(_is_literal, choices)):
            return self.choices(choices)
        if options := as_list(schema.get("anyOf") or schema.get("oneOf")):
            types = [self.of(option, depth + 1) for option in options]
        else:
            names = as_list(schema.get("type")) or [schema.get("type")]
            types = [self._named(str(name), schema, depth + 1) for name in names]
        return self.ANY if self.ANY in types else " | ".join(dict.fromkeys(types))

    def choices(self, values: list[Any]) -> str:
        return f"Literal[{', '.join(map(repr, values))}]"

    def array(self, item: str) -> str:
        return f"list[{item}]"

    def object(self, schema: JsonObject, depth: int) -> str:
        properties, required = fields_of(schema)
        if not 0 < len(properties) <= MAX_CHOICES:
            return "dict"
        fields = (
            f"{key if key in required else f'{key}?'!r}: {self.of(field, depth)}"
            for key, field in properties.items()
        )
        return f"{{{', '.join(fields)}}}"

    def _named(self, name: str, schema: JsonObject, depth: int) -> str:
        if name == "array":
            return self.array(self.of(schema.get("items"), depth))
        return self.object(schema, depth) if name == "object" else self.SCALARS.get(name, self.ANY)


def fields_of(schema: JsonObject) -> tuple[JsonObject, set[str]]:
    """Returns the schemas of an object's fields, and the names of those that are required."""
    required = [name for name in as_list(schema.get("required")) if isinstance(name, str)]
    properties = dict(as_object(schema.get("properties")))
    # A schema may be only a choice of shapes. Then any of their fields can be given.
    for keyword in ("allOf", "anyOf", "oneOf") if not properties and not required else ():
        for option in as_list(schema.get(keyword)):
            properties |= as_object(as_object(option).get("properties"))
    return properties | {name: {} for name in required if name not in properties}, set(required)


def _is_literal(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int)
