"""Reads JSON and text from a command's arguments, files and standard input."""

import getpass
import json
import sys
from typing import BinaryIO

from runwright.errors import InvalidInput, LimitExceeded
from runwright.json_values import JsonObject
from runwright.unicode import decode, with_lf

EXAMPLE = """'{"path": "a.txt"}'"""


def json_object(text: str, what: str) -> JsonObject:
    """Parse a JSON object, from standard input if `text` is `-`. `what` names the argument."""
    try:
        value = json.loads(sys.stdin.buffer.read() if text == "-" else text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} is not JSON: {error}. Write {EXAMPLE}.") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be an object, such as {EXAMPLE}.")
    return value


def read_text(file: BinaryIO, limit: int, name: str) -> str:
    """Read text of at most `limit` bytes, with Unix line ends. `name` is for error messages."""
    data = file.read(limit + 1)
    if len(data) > limit:
        raise LimitExceeded(f"{name} is larger than {limit:,} bytes. Shorten or split it.")
    try:
        return with_lf(decode(data))
    except UnicodeDecodeError:
        raise InvalidInput(f"{name} is not UTF-8 text. Save it as UTF-8.") from None


def read_hidden(prompt: str, limit: int, name: str) -> str:
    """Read a secret that a person types unseen, or else one that is piped in."""
    if sys.stdin.isatty():
        return getpass.getpass(prompt)
    return read_text(sys.stdin.buffer, limit, name)
