"""Turns bytes into text and back.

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
