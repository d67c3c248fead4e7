"""A JSON object that was typed as an argument."""

import json
import sys
from typing import Any

from runwright.errors import InvalidInput

EXAMPLE = """'{"path": "a.txt"}'"""


def json_object(text: str, what: str) -> dict[str, Any]:
    """`-` stands for standard input."""
    try:
        value = json.loads(sys.stdin.buffer.read() if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} is not JSON: {error}. Write {EXAMPLE}.") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be an object, such as {EXAMPLE}.")
    return value
