"""Reads the JSON that people type into a notebook: its metadata and `package.json`."""

import json

import json5
from pydantic_core import from_json

from runwright.errors import InvalidInput, LimitExceeded
from runwright.json_values import JsonObject

# The parser that takes comments and trailing commas is slow.
MAX_CHARACTERS = 32_000


def read_object(text: str, what: str) -> JsonObject:
    """Parse a JSON object that may have comments and trailing commas. `what` names it in errors."""
    if len(text) > MAX_CHARACTERS:
        raise LimitExceeded(f"{what} is longer than {MAX_CHARACTERS:,} characters. Shorten it.")
    try:
        # Once more as plain JSON, which joins surrogate pairs and refuses lone ones.
        value = from_json(json.dumps(json5.loads(text)))
    except RecursionError:
        raise LimitExceeded(f"{what} is nested too deeply. Flatten it.") from None
    except (ValueError, OverflowError) as error:
        cause = str(error).replace("<string>:", "line ")
        raise InvalidInput(f"{what} is not valid JSON ({cause}). Correct it.") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be a JSON object, in braces.")
    return value
