"""Describes the parameters and result of a saved tool's `main`, and converts a call's arguments.

`type_hints` handles the parameters that have standard types, and pydantic handles the others.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from .type_hints import Mismatch, Schema, Schemas, Unsupported, evaluated, read_at
from .values import as_json

if TYPE_CHECKING:
    from .pydantic_hints import PydanticParameters

Function = Callable[..., Any]

TYPE_CHECKING_TEST = re.compile(r"(\w+\.)?TYPE_CHECKING")


def describe(function: Function, source: str) -> tuple[Schema, Schema | None]:
    """Returns the JSON Schemas of the function's arguments and, if it has one, of its result."""
    if inspect.isasyncgenfunction(function):
        raise Unsupported("An async main can't yield. Gather the items in a list, and return it.")
    _run_type_checking_blocks(function, source)
    return _Parameters(function).schema(), _result_schema(function)


def converted(function: Function, source: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Converts JSON arguments to the types that the function's annotations name."""
    try:
        parameters = _Parameters(function)
    except Unsupported:  # These imports can be slow, so a call makes them only if it must.
        _run_type_checking_blocks(function, source)
        parameters = _Parameters(function)
    try:
        return parameters.convert(arguments)
    except Mismatch as error:
        raise Unsupported(f"Bad argument {error.placed}") from None
    except RecursionError:
        raise Unsupported("The arguments are nested too deeply.") from None


class _Parameters:
    def __init__(self, function: Function) -> None:
        self._standard: dict[str, tuple[Parameter, Schema]] = {}
        self._rest: tuple[Parameter, Schema] | None = None
        self._pydantic: PydanticParameters | None = None
        self._unknown_notes: dict[str, str] = {}
        others: list[Parameter] = []
        reasons: list[str] = []
        self._declared = inspect.signature(function).parameters
        for name, parameter in self._declared.items():
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY):
                raise Unsupported(
                    f"main gets its arguments by name, so {name} can't be positional."
                )
            schemas = Schemas()
            parameter, schema = _resolved(function, parameter, schemas)
            self._unknown_notes.update(dict.fromkeys(schemas.unknown_notes, name))
            reasons += [f"The parameter {name} uses {each}" for each in schemas.for_pydantic]
            is_rest = parameter.kind is Parameter.VAR_KEYWORD
            if schemas.for_pydantic or (is_rest and others):
                others.append(parameter)
            elif is_rest:
                self._rest = parameter, schema
            else:
                self._standard[name] = parameter, schema
        if others:
            self._pydantic = _with_pydantic(function, others, reasons[0])

    def schema(self) -> Schema:
        for note, name in self._unknown_notes.items():
            raise Unsupported(
                f"The parameter {name}: {note} would have no effect. Remove it, or use pydantic's "
                "Field for a constraint and plain text for a description."
            )
        rest = (self._rest[1] or True) if self._rest else False
        schema: Schema = {"type": "object", "properties": {}, "additionalProperties": rest}
        schema |= self._pydantic.schema() if self._pydantic else {}
        properties, required = schema["properties"], schema.pop("required", [])
        for name, (parameter, field) in self._standard.items():
            if parameter.default is Parameter.empty:
                properties[name] = field
                required.append(name)
            else:
                properties[name] = field | {"default": as_json(parameter.default)}
        names = dict.fromkeys(name for name in (*self._declared, *properties) if name in properties)
        schema["properties"] = {name: properties[name] for name in names}
        return schema | ({"required": [n for n in names if n in required]} if required else {})

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        result, others = {}, {}
        for name, value in arguments.items():
            if value is None and name in self._declared and self._declared[name].default is None:
                continue  # As in `limit: int = None`.
            if known := self._standard.get(name, self._rest):
                result[name] = read_at(name, value, known[0].annotation).value
            else:
                others[name] = value
        return result | (self._pydantic.convert(others) if self._pydantic else others)


def _resolved(
    function: Function, parameter: Parameter, schemas: Schemas
) -> tuple[Parameter, Schema]:
    """Returns the parameter with its annotation evaluated, and its schema."""
    name, default, hint = parameter.name, parameter.default, parameter.annotation
    if hint is Parameter.empty:
        hint = type(default) if type(default) in (str, bool, int, float) else Any
    if hasattr(default, "default") and hasattr(default, "default_factory"):
        schemas.note(default)
    try:
        hint = evaluated(hint, _globals(function))
        return parameter.replace(annotation=hint), schemas.of(hint)
    except Unsupported as error:
        raise Unsupported(f"The parameter {name}: {error}") from None
    except (NameError, TypeError, AttributeError, SyntaxError) as error:
        fix = "Define or import each name that it uses at the top level."
        if sys.version_info < (3, 10) and "|" in str(error):
            fix = "On Python 3.9, write Union[A, B] or Optional[A]."
        raise Unsupported(
            f"The type of the parameter {name} can't be read: {error}. {fix}"
        ) from None


def _globals(function: Function) -> dict[str, Any]:
    return getattr(inspect.unwrap(function), "__globals__", {})


def _with_pydantic(function: Function, given: list[Parameter], reason: str) -> PydanticParameters:
    try:
        from .pydantic_hints import PydanticParameters
    except ImportError:
        raise Unsupported(
            f"{reason}, which needs pydantic 2. Add it to the tool's dependencies, or use str, "
            "int, float, bool, list, dict, Literal, a date, an Enum, a dataclass or a TypedDict."
        ) from None
    return PydanticParameters(function.__module__, given)


def _result_schema(function: Function) -> Schema | None:
    """Returns the result's schema, or None if JSON Schema can't describe it, as for a table."""
    if (annotation := inspect.signature(function).return_annotation) is Parameter.empty:
        return None
    with suppress(Exception):
        hint, schemas = evaluated(annotation, _globals(function)), Schemas()
        schema = schemas.of(hint)
        if schemas.for_pydantic:
            from .pydantic_hints import result_schema

            schema = result_schema(hint)
        return schema or None
    return None


def _run_type_checking_blocks(function: Function, source: str) -> None:
    """Runs the module's `if TYPE_CHECKING:` blocks, to define the names that it still lacks."""
    namespace = _globals(function)
    found = dict(namespace)
    for node in ast.parse(source).body if "TYPE_CHECKING" in source else ():
        if isinstance(node, ast.If) and TYPE_CHECKING_TEST.fullmatch(ast.unparse(node.test)):
            for statement in node.body:
                with suppress(Exception):  # The annotation that needs the name reports it.
                    exec(compile(ast.Module([statement], []), "<annotations>", "exec"), found)
    namespace.update(found | namespace)
