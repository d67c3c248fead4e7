"""Reads a call's arguments as clients really send them."""

import copy
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from runwright.errors import InvalidInput, describe_problems


def parse_arguments(model: type[BaseModel], sent: Mapping[str, Any] | None) -> BaseModel:
    """Null stands for a missing argument, except in those that the model passes on unread.

    Some clients send numbers, lists and objects as JSON in a string. A string is decoded only
    where the model refused it for being one, so text that looks like JSON stays text.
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
    if not (isinstance(problem["input"], str) and problem["type"].endswith(("_type", "_parsing"))):
        return False
    holder: Any = None
    key: int | str = ""
    value: Any = values
    try:
        for step in problem["loc"]:
            if isinstance(value, dict | list):  # Further steps name the members of a union.
                holder, key, value = value, step, value[step]  # type: ignore[index]
        decoded = from_json(value, allow_inf_nan=False)
    except (LookupError, TypeError, ValueError):
        return False
    holder[key] = decoded
    return True


def _names(model: type[BaseModel]) -> str:
    fields = model.model_fields.items()
    names = [(each.alias or name) + ("" if each.is_required() else "?") for name, each in fields]
    return ", ".join(names) or "none"
