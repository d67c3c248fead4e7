"""JSON and Python strings can hold half of a surrogate pair, as in a cut-off emoji. UTF-8 can't."""


def to_utf8(text: str) -> bytes:
    """Each lone surrogate becomes `?`."""
    return text.encode(errors="replace")


def without_surrogates(text: str) -> str:
    return text if text.isascii() else to_utf8(text).decode()
