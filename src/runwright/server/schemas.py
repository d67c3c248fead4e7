"""JSON schemas for tools. Every character of an input schema costs each client's model tokens."""

from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from runwright.tools.portable import for_hosts


class _Untitled(GenerateJsonSchema):
    """Leaves out what repeats a name, and classes' docstrings, which are for programmers."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        return _without(super().model_schema(schema), "title", "description")

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        return _without(super().enum_schema(schema), "title", "description")


class _Compact(_Untitled):
    """An argument that may be null may as well be left out, so null is not mentioned."""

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
