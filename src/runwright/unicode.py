"""Turns bytes into text and back, and tidies text.

JSON and Python strings can hold half of a surrogate pair, as in a cut-off emoji. UTF-8 can't.
Such a half also comes from a file's name, the command line or a Python caller, so text is cleaned
where it must become UTF-8. What must read back exactly, such as a call's arguments, keeps it.
"""

import json
from collections.abc import Callable
from typing import Any


def decode(data: bytes, errors: str = "strict") -> str:
    """Reads a file or a pipe as UTF-8, or as the UTF-16 that PowerShell's `>` writes.

    Drops a byte-order mark. Raises `UnicodeDecodeError` for other encodings, unless `errors` is
    "replace".
    """
    return data.decode(json.detect_encoding(data), errors)


def to_utf8(text: str) -> bytes:
    """Encodes text, with `?` for each lone surrogate."""
    return text.encode(errors="replace")


def utf8_json(value: object, default: Callable[[Any], Any] | None = None) -> bytes:
    """Writes JSON with `?` for each lone surrogate. pydantic refuses to read or write those."""
    return to_utf8(json.dumps(value, ensure_ascii=False, default=default))


def without_surrogates(text: str) -> str:
    return text if text.isascii() else to_utf8(text).decode()


def with_lf(text: str) -> str:
    """Turns the line ends of Windows and old Macs into those of Unix."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable_line(text: str) -> str:
    """Replaces each line break, tab or other control character with a space."""
    return "".join(each if each.isprintable() else " " for each in text)
