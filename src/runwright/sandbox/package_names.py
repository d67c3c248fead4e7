"""Checks that a package is a registry's name and version, and never a path, URL or option."""

import re
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement

from runwright.errors import InvalidInput

MAX_LENGTH = 500
# Both installers take a name with such an ending for a file.
ARCHIVE = re.compile(r"\.(whl|egg|zip|tar|tgz|tbz2?|tlz|txz|tar.(gz|bz2|xz|zst|lz|lzma))$", re.I)
NODE_PACKAGE = re.compile(
    r"(?P<name>(@[a-z0-9][\w.-]*/[\w-]|[a-z0-9])[\w.-]*)(@(?P<range>(?![ .])[\w.^~<>=|*+ -]*))?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class NodePackage:
    name: str
    range: str
    """Empty for the newest version."""

    def __str__(self) -> str:
        return f"{self.name}@{self.range}" if self.range else self.name


def python_requirement(text: str) -> Requirement:
    refusal = _refusal(text, "PyPI", "`pandas` or `pandas>=2,<4`")
    if len(text) > MAX_LENGTH:
        raise refusal
    try:
        requirement = Requirement(text.strip())
    except (InvalidRequirement, RecursionError):
        raise refusal from None
    # `===` compares with any text, a path included.
    odd_version = re.search(r"[^\w.*+!<>=~,-]", str(requirement.specifier))
    if requirement.url or odd_version or not str(requirement).isprintable():
        raise refusal
    if ARCHIVE.search(requirement.name) or ARCHIVE.search(str(requirement.specifier)):
        raise refusal
    return requirement


def node_package(text: str) -> NodePackage:
    match = NODE_PACKAGE.fullmatch(text.strip()) if len(text) <= MAX_LENGTH else None
    if not match or ARCHIVE.search(match["name"]) or ARCHIVE.search(match[0]):
        raise _refusal(text, "npm", "`zod` or `zod@^4`")
    return NodePackage(match["name"], match["range"] or "")


def _refusal(text: str, registry: str, examples: str) -> InvalidInput:
    # A URL may hold a password.
    shown = "A URL" if "://" in text else repr(text[:80])
    return InvalidInput(
        f"{shown} is not a package of {registry}. Give a name and perhaps a version, such as "
        f"{examples}. Paths, URLs and options are not taken."
    )
