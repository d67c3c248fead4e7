"""Reads a spec's path templates, and finds the values that would lead out of one."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

from runwright.tools.openapi.document import SpecError

TEMPLATE = re.compile(r"\{[+*]?([^{}]+?)[+*]?\}")


def template_of(path: str) -> str:
    """Percent-encodes a path around its `{names}`. Specs tell operations apart after a `#`."""
    pieces = TEMPLATE.split(path.partition("#")[0].strip())
    pieces[::2] = [quote(each, "/%?=&:@!$'()*+,;") for each in pieces[::2]]
    pieces[1::2] = [f"{{{each}}}" for each in pieces[1::2]]
    if leaves_its_path((template := "".join(pieces)).partition("?")[0]):
        raise SpecError("its path has . or .. in it")
    return template if template.startswith("/") else f"/{template}"


def leaves_its_path(path: str) -> bool:
    """Says whether a path has `.` or `..` in it, also for a server that decodes it first."""
    return any(part.partition(";")[0] in (".", "..") for part in _decoded(path).split("/"))


@dataclass(slots=True)
class Routes:
    """A spec's operations as a tree, by their method and then by each part of their path."""

    children: dict[str, "Routes"] = field(default_factory=dict)
    name: str | None = None
    pattern: tuple[str, ...] = ()

    def add(self, method: str, template: str, name: str) -> None:
        node, pattern = self, _pattern(template)
        for part in (method, *pattern):
            node = node.children.setdefault(part, Routes())
        node.name, node.pattern = name, pattern

    def other(self, method: str, template: str, path: str) -> str | None:
        """Names another operation that a server may take this filled template for.

        A value can spell a fixed part of that operation's path. It can also add parts, since many
        servers decode `%2F` before they choose the operation.
        """
        own, parts = _pattern(template), _parts(quote(_decoded(path)))
        nodes = [self]
        for part in (method, *parts):
            nodes = [
                child
                for node in nodes
                for pattern, child in node.children.items()
                if pattern == part or ("*" in pattern and fnmatchcase(part, pattern))
            ]
        for node in nodes:
            pairs = zip(node.pattern, own, strict=False)
            is_narrower = any(
                theirs != ours and fnmatchcase(theirs, ours) for theirs, ours in pairs
            )
            if node.name and (len(own) != len(parts) or is_narrower):
                return node.name
        return None


def _pattern(template: str) -> tuple[str, ...]:
    """Returns a template's parts, with `*` for each name."""
    fixed = TEMPLATE.split(template.partition("?")[0])[::2]
    return _parts("*".join(quote(_decoded(each)) for each in fixed))


def _parts(path: str) -> tuple[str, ...]:
    return tuple(filter(None, path.split("/")))


def _decoded(path: str) -> str:
    return unquote(unquote(path)).replace("\\", "/")
