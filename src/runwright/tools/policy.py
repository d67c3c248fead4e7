"""Which of a source's tools a user is offered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from fnmatch import fnmatchcase

from runwright.tools.python.names import python_name
from runwright.tools.source import Tool
from runwright.work import current_confirm


class Confirmation(IntEnum):
    """Why a call needs approval."""

    NONE = 0
    AS_WRITE = 1
    """Only because it may write."""
    ALWAYS = 2
    """`confirm` is `all`, or its tool is listed in `confirm_tools`."""


@dataclass(frozen=True)
class Policy:
    """Globs that fit `TOOL` or `SERVER.TOOL`, in either spelling and any letter case."""

    allow: Sequence[str] | None = None
    deny: Sequence[str] = ()
    read_only: bool = False
    reads: Sequence[str] = ()
    """Tools that only read, by the operator's word."""
    confirm: str | None = None
    """None if only `confirm_tools` counts."""
    confirm_tools: Sequence[str] = ()
    in_config: bool = False
    """It comes from an entry of `mcp.json`, not from settings."""

    def confirmation(self, server: str, tool: Tool) -> Confirmation:
        """A run is held to its starter's `confirm` as well as to this process's."""
        modes = (self.confirm, current_confirm()) if self.confirm else ()
        if "all" in modes or _matches(self.confirm_tools, server, tool.alias_of or tool.name):
            return Confirmation.ALWAYS
        is_confirmed = "writes" in modes and not tool.read_only
        return Confirmation.AS_WRITE if is_confirmed else Confirmation.NONE

    def marked(self, server: str, tool: Tool) -> Tool:
        is_read = _matches(self.reads, server, tool.alias_of or tool.name)
        return replace(tool, read_only=True) if is_read else tool

    def refused_by(self, server: str, tool: Tool) -> str | None:
        """The setting that keeps the tool from the user, if one does."""
        name = tool.alias_of or tool.name
        if _matches(self.deny, server, name):
            return "denyTools in mcp.json" if self.in_config else "--deny-tools"
        if self.allow is not None and not _matches(self.allow, server, name):
            return "allowTools in mcp.json" if self.in_config else "--allow-tools"
        if self.read_only and not tool.read_only:
            return "--read-only, since it is not known to only read"
        return None


def fits_glob(tool: str, glob: str) -> bool:
    """Whether an entry of a saved tool's `uses` covers that tool of its server."""
    function = python_name(tool)
    return function == python_name(glob) or fnmatchcase(tool, glob) or fnmatchcase(function, glob)


def _matches(globs: Sequence[str], server: str, tool: str) -> bool:
    if not globs:
        return False
    function = python_name(tool)
    spellings = (tool, function, f"{server}.{tool}", f"{python_name(server)}.{function}")
    return any(
        name.lower() == glob.lower() or fnmatchcase(name.lower(), glob.lower())
        for glob in globs
        for name in spellings
    )
