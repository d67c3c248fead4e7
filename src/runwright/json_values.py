"""JSON objects, as tools take and give them, and the base of the models that results are."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from runwright.errors import InvalidInput

JsonObject = dict[str, Any]

OMIT_IF_NONE: Any = Field(None, exclude_if=lambda value: value is None)
"""The default of a field that JSON leaves out while it is None, which saves an agent's tokens."""
OMIT_IF_EMPTY: Any = Field([], exclude_if=lambda items: not items)


class FrozenModel(BaseModel):
    """A model that can't be changed. Its validator is built on first use, for a quick start."""

    model_config = ConfigDict(defer_build=True, frozen=True)


def as_object(value: object) -> JsonObject:
    """The value if it is an object, or else an empty one. For reading untrusted JSON."""
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    """The value if it is a list, or else an empty one. For reading untrusted JSON."""
    return value if isinstance(value, list) else []


def check_json(arguments: JsonObject) -> None:
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise InvalidInput('A tool\'s arguments must be an object, such as {"path": "a.txt"}.')
    try:
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"A tool's arguments must be JSON: {error}.") from None


def canonical(arguments: JsonObject) -> str:
    """The text by which to compare arguments, since to Python `1 == True`."""
    return json.dumps(arguments, sort_keys=True)


def text_or_json(value: object) -> str:
    """Returns a text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def referenced(root: object, reference: str) -> object:
    """Returns the part of a schema that a `$ref` such as `#/$defs/Item` names, or else None."""
    for step in reference.split("/")[1:]:
        root = as_object(root).get(step)
    return root
