"""Which of a source's tools a user is offered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from runwright.tools.python.names import python_name
from runwright.tools.source import Tool


@dataclass(frozen=True)
class Policy:
    """Globs that fit `TOOL` or `SERVER.TOOL`, in either spelling and any letter case."""

    allow: Sequence[str] | None = None
    deny: Sequence[str] = ()
    read_only: bool = False
    reads: Sequence[str] = ()
    """Tools that only read, by the operator's word."""
    confirm: str = "off"
    confirm_tools: Sequence[str] = ()

    def needs_approval(self, server: str, tool: Tool) -> bool:
        if self.confirm == "all" or (self.confirm == "writes" and not tool.read_only):
            return True
        names = self.confirm_tools
        return bool(names) and _matches(names, server, tool.alias_of or tool.name)

    def marked(self, server: str, tool: Tool) -> Tool:
        is_read = self.reads and _matches(self.reads, server, tool.alias_of or tool.name)
        return replace(tool, read_only=True) if is_read else tool

    def permits(self, server: str, tool: Tool) -> bool:
        if self.read_only and not tool.read_only:
            return False
        name = tool.alias_of or tool.name
        if self.allow is not None and not _matches(self.allow, server, name):
            return False
        return not (self.deny and _matches(self.deny, server, name))


def _matches(globs: Sequence[str], server: str, tool: str) -> bool:
    function = python_name(tool)
    spellings = (tool, function, f"{server}.{tool}", f"{python_name(server)}.{function}")
    return any(
        name.lower() == glob.lower() or fnmatchcase(name.lower(), glob.lower())
        for glob in globs
        for name in spellings
    )
