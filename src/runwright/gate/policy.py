"""Matches tools against the globs in rights and in a saved tool's `uses`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from runwright.names import python_name
from runwright.rights import Rights


def refused_by(rights: Rights, server: str, tool: str, *, read_only: bool) -> str | None:
    """Returns the name of the setting that forbids a tool under these rights, if one does."""
    if matches(rights.deny_tools, server, tool):
        return "deny_tools"
    if not all(matches(globs, server, tool) for globs in rights.allow_tools):
        return "allow_tools"
    return "read_only" if rights.read_only and not read_only else None


def matches(globs: Sequence[str], server: str, tool: str) -> bool:
    """Whether a setting's glob fits `TOOL` or `SERVER.TOOL`, in either spelling and any case."""
    if not globs:
        return False
    function = python_name(tool)
    spellings = (tool, function, f"{server}.{tool}", f"{python_name(server)}.{function}")
    return any(
        name.lower() == glob.lower() or fnmatchcase(name.lower(), glob.lower())
        for glob in globs
        for name in spellings
    )


def is_in_uses(uses: Sequence[str], server: str, tool: str) -> bool:
    """Whether an entry of a saved tool's `uses`, such as `slack.*`, covers that tool."""
    module, function = python_name(server), python_name(tool)
    return any(
        function == python_name(glob) or fnmatchcase(tool, glob) or fnmatchcase(function, glob)
        for its_module, _, glob in (entry.partition(".") for entry in uses)
        if its_module == module
    )
