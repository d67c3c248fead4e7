"""Matches a call's arguments to the patterns of a rule.

We can't know how a server splits, decodes or resolves a text. So a `*` stands only for a part of
one plain name, and every character that could have a meaning must be in the pattern itself.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import unquote

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject, as_object

LONGEST_PATTERN = 2000
HINT = "A * stands for letters, digits, spaces and - _ . + within one name, and never for a /."

_SEPARATOR = re.compile(r"([^\w .+*-])")
# A space and the characters outside ASCII can be in a URL only in this form.
_NEEDED_ESCAPES = re.compile(r"(?:%20|%[89a-fA-F][0-9a-fA-F])+")
_STAR_IN_ORIGIN = re.compile(r"[^/]*\*[^/]*//|[^/]*//[^/]*\*")
# Servers take these in the place of a request's own method, host or path.
_REROUTING_HEADER = re.compile(
    r"x-(http-)?method(-override)?|x-(original|rewrite)-ur[il]|x-forwarded-.*|forwarded|(x-)?host"
)


def check(patterns: Mapping[str, str]) -> None:
    """Raises `InvalidInput` for a pattern that is malformed, or could match another host."""
    for name, pattern in patterns.items():
        if len(pattern) > LONGEST_PATTERN:
            problem = f"is over {LONGEST_PATTERN:,} characters long"
        elif "**" in pattern.removesuffix("/**"):
            problem = "may have ** only at its end, as in /data/reports/**"
        elif _STAR_IN_ORIGIN.match(pattern):
            problem = "must spell out its scheme and host, as in https://example.com/issues/*"
        else:
            continue
        raise InvalidInput(f"The pattern for {name[:100]!r} {problem}.")


def mismatch(patterns: Mapping[str, str], arguments: JsonObject) -> str | None:
    """Says why the arguments don't match, or returns None. In a list, every item must match."""
    for name, pattern in patterns.items():
        if name not in arguments:
            names = ", ".join(map(ascii, arguments))[:500] or "none"
            return f"It has no argument {name[:100]!r}. It has: {names}."
        value = arguments[name]
        for item in value if isinstance(value, list) and value else [value]:
            if not isinstance(item, str):
                return f"Its {name[:100]!r} is no text, nor a list of texts. Keep it fixed instead."
            if not matches(pattern, item):
                return f"{item[:300]!a} doesn't match {pattern[:300]!a}. {HINT}"
    for header in as_object(arguments.get("headers")) if patterns else ():
        if _REROUTING_HEADER.fullmatch(header.lower().replace("_", "-")):
            return f"Its header {header[:100]!a} could take it elsewhere than its URL says."
    return None


def matches(pattern: str, text: str) -> bool:
    if "://" in pattern:
        pattern, text = _unescaped(pattern), _unescaped(text)
    if pattern.endswith("/**"):
        pattern = pattern[:-1] + "/*" * (text.count("/") - pattern.count("/"))
    if "@" in pattern and text.count(" ") != pattern.count(" "):  # It may be two addresses.
        return False
    wanted = _SEPARATOR.split(pattern)
    given = _SEPARATOR.split(text, maxsplit=len(wanted))
    return len(wanted) == len(given) and all(map(_name_matches, wanted, given))


def _name_matches(pattern: str, name: str) -> bool:
    """A `*` never makes a name that is empty or hidden, or that leads to another folder."""
    if "*" not in pattern:
        return name == pattern
    is_hidden = name.lstrip().startswith(".") and not pattern.lstrip().startswith(".")
    if is_hidden or not name.strip(". ") or ".." in name or "*" in name:
        return False
    return not _SEPARATOR.search(name) and fnmatchcase(name, pattern)


def _unescaped(url: str) -> str:
    return _NEEDED_ESCAPES.sub(lambda found: unquote(found[0], errors="surrogateescape"), url)
