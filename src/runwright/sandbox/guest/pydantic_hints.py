"""Has pydantic describe and check the parameters whose types or constraints need it."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic._internal import _generate_schema
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaError

from .type_hints import Mismatch, Schema, Unsupported, description_in, hints_of

# Before Python 3.12, pydantic refuses `typing.TypedDict`, because it can't find validators on the
# base classes of one. Its fields are read correctly.
_generate_schema._SUPPORTS_TYPEDDICT = True

MOST_PROBLEMS = 5
NUMBERS = ("int", "float", "decimal", "bool")
COLLECTIONS = ("list", "set", "frozenset", "tuple", "dict")
# The types that each constraint can't apply to. pydantic accepts these pairs, then fails each call.
MISFITS = {
    **dict.fromkeys(("min_length", "max_length"), (*NUMBERS, "date", "time", "datetime")),
    **dict.fromkeys(("gt", "ge", "lt", "le", "multiple_of"), ("str", *COLLECTIONS)),
    "pattern": (*NUMBERS, *COLLECTIONS, "date", "time", "datetime"),
}


class PydanticParameters:
    def __init__(self, module: str, parameters: list[inspect.Parameter]) -> None:
        def collect(**arguments: Any) -> dict[str, Any]:
            return arguments

        self._hints = {each.name: each.annotation for each in parameters}
        collect.__module__, collect.__annotations__ = module, self._hints
        vars(collect).update(__signature__=inspect.Signature(parameters))
        try:
            self._adapter = _adapter(collect)
            self._nodes = list(_nodes(self._adapter.core_schema))
        except Exception as error:
            raise self._unsupported(error) from None
        # By default pydantic drops unknown fields. They are refused, unless a class wants them.
        is_open = any(n.get("extra_fields_behavior") in ("allow", "ignore") for n in self._nodes)
        can_forbid = "extra" in inspect.signature(TypeAdapter.validate_json).parameters
        self._options: Any = {"extra": "forbid"} if can_forbid and not is_open else {}

    def schema(self) -> Schema:
        for constraint, kind in (pair for node in self._nodes for pair in _late_checks(node)):
            if kind in MISFITS.get(constraint, ()):
                raise Unsupported(
                    f"The parameter {' or '.join(self._hints)}: {constraint} can't apply to "
                    f"{kind}. Put it on the type that it limits, as in list[Annotated[str, ...]]."
                )
        try:
            schema = self._adapter.json_schema(schema_generator=_Generator)
        except Exception as error:
            raise self._unsupported(error) from None
        return _described(schema, self._hints)

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            return dict(self._adapter.validate_json(json.dumps(arguments), **self._options))
        except ValidationError as error:
            problems = [Mismatch(each["msg"], *each["loc"]) for each in error.errors()]
            raise Mismatch.of_all(problems[:MOST_PROBLEMS]) from None

    def _unsupported(self, error: Exception) -> Unsupported:
        cause = str(error).partition("\n\n")[0].partition(" Set `arbitrary")[0].rstrip(".")
        return Unsupported(
            f"The parameter {' or '.join(self._hints)} can't be read from JSON: {cause}. "
            "Give it a type that JSON can stand for, and convert it in main."
        )


def result_schema(hint: Any) -> Schema:
    adapter: TypeAdapter[Any] = TypeAdapter(hint)
    return adapter.json_schema(mode="serialization", by_alias=False, schema_generator=_Generator)


def _adapter(function: Any) -> TypeAdapter[Any]:
    config = ConfigDict(populate_by_name=True)
    try:
        return TypeAdapter(function, config=config)
    except SchemaError:  # pydantic's own engine for patterns knows no lookahead.
        return TypeAdapter(function, config=config | ConfigDict(regex_engine="python-re"))


class _Generator(GenerateJsonSchema):
    """Leaves out titles, keeps descriptions in plain text, and refuses unknown fields."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        return self._record(super().model_schema(schema), schema)

    def dataclass_schema(self, schema: Any) -> Schema:
        return self._record(super().dataclass_schema(schema), schema)

    def typed_dict_schema(self, schema: Any) -> Schema:
        return self._record(super().typed_dict_schema(schema), schema)

    def _record(self, generated: Schema, core: Any) -> Schema:
        generated.pop("title", None)
        if "properties" in generated and not core.get("config", {}).get("extra_fields_behavior"):
            generated.setdefault("additionalProperties", False)
        with suppress(NameError, KeyError, TypeError):
            _described(generated, hints_of(core["cls"]))
        return generated


def _described(schema: Schema, hints: dict[str, Any]) -> Schema:
    for name, field in schema.get("properties", {}).items():
        field.update(description_in(getattr(hints.get(name), "__metadata__", ())))
    return schema


def _late_checks(node: Schema) -> list[tuple[str, Any]]:
    """The constraints that this node of a core schema checks afterwards, each with its type."""
    if node.get("type") == "function-after":
        constraints, inner = getattr(node["function"]["function"], "keywords", ()), node["schema"]
    elif node.get("type") == "chain":
        constraints, inner = node["steps"][-1].get("schema", ()), node["steps"][0]
    else:
        return []
    members = [each for each in inner.get("choices", [inner]) if isinstance(each, dict)]
    return [(constraint, each["type"]) for constraint in constraints for each in members]


def _nodes(tree: Any) -> Iterator[Schema]:
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    for part in tree if isinstance(tree, (list, tuple)) else ():
        yield from _nodes(part)
