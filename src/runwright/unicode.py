"""Turns bytes into text and back, and tidies text.

JSON and Python strings can hold half of a surrogate pair, as in a cut-off emoji. UTF-8 can't.
"""

import json


def decode(data: bytes, errors: str = "strict") -> str:
    """Reads a file or a pipe as UTF-8, or as the UTF-16 that PowerShell's `>` writes.

    Drops a byte-order mark. Raises `UnicodeDecodeError` for other encodings, unless `errors` is
    "replace".
    """
    return data.decode(json.detect_encoding(data), errors)


def to_utf8(text: str) -> bytes:
    """Encodes text, with `?` for each lone surrogate."""
    return text.encode(errors="replace")


def without_surrogates(text: str) -> str:
    return text if text.isascii() else to_utf8(text).decode()


def with_lf(text: str) -> str:
    """Turns the line ends of Windows and old Macs into those of Unix."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable_line(text: str) -> str:
    """Replaces each line break, tab or other control character with a space."""
    return "".join(each if each.isprintable() else " " for each in text)
