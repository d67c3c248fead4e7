"""Describes tools' arguments and results as JSON Schema, and parses the arguments that arrive.

Input schemas are kept short, since every character costs each client's model tokens.
"""

import copy
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import ErrorDetails, core_schema, from_json

from runwright.errors import InvalidInput, describe_problems
from runwright.tools.portable import for_hosts


class _Untitled(GenerateJsonSchema):
    """Omits titles, which repeat names, and class docstrings, which are for programmers."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _without(super().model_schema(schema), "title", "description")

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        return _without(super().enum_schema(schema), "title", "description")


class _Compact(_Untitled):
    """Also omits obvious defaults, and null, since a client can leave the argument out instead."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        generated = super().default_schema(schema)
        is_obvious = generated.get("default") in (None, "", [], {})
        return _without(generated, "default") if is_obvious else generated

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _without(super().model_schema(schema), "additionalProperties")


def input_schema(arguments: type[BaseModel]) -> JsonSchemaValue:
    return for_hosts(arguments.model_json_schema(schema_generator=_Compact))


def output_schema(result: Any) -> JsonSchemaValue:
    schema = TypeAdapter(result).json_schema(mode="serialization", schema_generator=_Untitled)
    return {"type": "object", **schema}


def _without(schema: JsonSchemaValue, *keys: str) -> JsonSchemaValue:
    return {key: value for key, value in schema.items() if key not in keys}


def parse_arguments(model: type[BaseModel], sent: Mapping[str, Any] | None) -> BaseModel:
    """Validate a call's arguments as clients really send them.

    Null counts as a missing argument, unless `model` takes any arguments. Some clients send
    numbers, lists and objects as JSON in a string. A string is decoded only where `model` refused
    it for being a string, so text that looks like JSON stays text.
    """
    values = dict(sent or {})
    keeps_null = model.model_config.get("extra") == "allow"
    while True:
        values = {name: value for name, value in values.items() if value is not None or keeps_null}
        try:
            return model.model_validate(values)
        except ValidationError as error:
            values = copy.deepcopy(values)
            if not sum(_decode_in_place(values, problem) for problem in error.errors()):
                cause = describe_problems(error)
                raise InvalidInput(f"Bad arguments. {cause}. It takes: {_names(model)}.") from None


def _decode_in_place(values: dict[str, Any], problem: ErrorDetails) -> bool:
    """Replace the string that `problem` is about with the JSON in it. Gives whether that worked."""
    if not (isinstance(problem["input"], str) and problem["type"].endswith(("_type", "_parsing"))):
        return False
    parent: Any = None
    key: int | str = ""
    value: Any = values
    try:
        for step in problem["loc"]:
            if isinstance(value, dict | list):  # Further steps name the members of a union.
                parent, key, value = value, step, value[step]  # type: ignore[index]
        decoded = from_json(value, allow_inf_nan=False)
    except (LookupError, TypeError, ValueError):
        return False
    parent[key] = decoded
    return True


def _names(model: type[BaseModel]) -> str:
    fields = model.model_fields.items()
    names = [(each.alias or name) + ("" if each.is_required() else "?") for name, each in fields]
    return ", ".join(names) or "none"
