"""Python names for servers, tools and parameters."""

import keyword
import unicodedata
from collections.abc import Iterable


def python_name(name: str) -> str:
    """Make an identifier: replace invalid characters with `_`, and add `_` to a keyword."""
    if not (name.isascii() and name.isidentifier()):
        # Python compares identifiers in this form.
        letters = unicodedata.normalize("NFKC", name)
        name = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in letters)
        if not name.isidentifier():
            name = f"_{name}"
    is_special = name.startswith("__") and name.endswith("__")
    return f"{name}_" if keyword.iskeyword(name) or is_special else name


def python_names(names: Iterable[str], reserved: Iterable[str] = ()) -> dict[str, str]:
    """Map each name to a distinct identifier. Names that are valid already take priority."""
    wanted = {name: python_name(name) for name in names}
    taken = set(reserved)
    given = {}
    for name in sorted(wanted, key=lambda name: (wanted[name] != name, name)):
        identifier = wanted[name]
        if identifier in taken:
            identifier = f"{identifier}_{len(taken) if f'{identifier}_' in taken else ''}"
        while identifier in taken:
            identifier += "_"
        taken.add(identifier)
        given[name] = identifier
    return {name: given[name] for name in wanted}
