"""JSON objects, as tools take and give them."""

import json
from typing import Any

from runwright.errors import InvalidInput

JsonObject = dict[str, Any]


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
