"""A tool's rights: the tools and hosts that it may use, and a broker that keeps it to them.

An entry is `SERVER.TOOL`, in which the tool may be a glob, or `host:HOST[:PORT]`.
"""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from http import HTTPMethod
from typing import Any, Protocol

from runwright.errors import InvalidInput, LimitExceeded, NotFound, RunwrightError
from runwright.sandbox.broker import Broker, JsonObject
from runwright.settings.hosts import HostPattern
from runwright.tools.calls import CallRequest, refuse
from runwright.tools.journal import Send
from runwright.tools.policy import fits_glob
from runwright.tools.python.names import python_name
from runwright.tools.results import ToolResult

HOST = "host:"
MOST_ENTRIES = 500
LONGEST_ENTRY = 300
MOST_FAILURES = 20
SERVERS = "sandbox_py.servers"
URL = re.compile(r"""["'`]https?://([\w.:\[\]-]+)[/?"'`]""")
CALL_BY_NAME = re.compile(
    r"""\b(?:call_tool|callTool)\(\s*["']([^"'\n]+)["'],\s*["']([^"'\n]+)["']"""
)


class MadeCall(Protocol):
    provider: str
    tool: str
    outcome: Any


def checked(entries: Sequence[str], server_name: Callable[[str], str]) -> list[str]:
    """In one spelling. A server's name stands for all its tools, and a URL for its host."""
    if isinstance(entries, str) or len(entries) > MOST_ENTRIES:
        raise LimitExceeded(f'uses is a list of at most {MOST_ENTRIES}, such as ["slack.*"].')
    return sorted({_checked(entry.strip(), server_name) for entry in entries if entry.strip()})


def of_calls(calls: Iterable[MadeCall]) -> list[str]:
    """What the calls in a journal have used."""
    return sorted(
        {
            HOST + call.provider
            if call.tool in HTTPMethod.__members__
            else _entry(call.provider, call.tool)
            for call in calls
            if call.outcome != "refused"
        }
    )


def named_in(code: str, tree: ast.Module | None) -> list[str]:
    """The tools and hosts that are written out in the code."""
    found = {_entry(*names) for names in CALL_BY_NAME.findall(code)}
    for host in URL.findall(code) if re.search(r"\b(fetch|requests|httpx|urllib)\b", code) else ():
        with contextlib.suppress(InvalidInput):
            found.add(f"{HOST}{HostPattern.parse(host)}")
    nodes = list(ast.walk(tree)) if tree else []
    imported = dict(pair for node in nodes for pair in _imports(node))
    for node in nodes:
        first, dot, rest = _dotted(node).partition(".")
        path = imported.get(first, "") + dot + rest
        if path.startswith(f"{SERVERS}.") and path.count(".") == 3:
            found.add(path.removeprefix(f"{SERVERS}."))
    return sorted(found)


def permits(uses: Sequence[str], server: str, tool: str) -> bool:
    module = python_name(server)
    return any(fits_glob(tool, glob) for its, glob in tools_in(uses) if its == module)


def covers(uses: Sequence[str], entry: str) -> bool:
    if entry.startswith(HOST):
        return bool(_shared_hosts(_hosts_in(uses), _hosts_in([entry])))
    return permits(uses, *entry.split(".", 1))


def tools_in(uses: Sequence[str]) -> list[tuple[str, str]]:
    """Each as its server's module, and a glob."""
    parts = (entry.partition(".") for entry in uses if not entry.startswith(HOST))
    return [(module, glob) for module, _, glob in parts]


@dataclass
class WatchedTools:
    """The caller's tools, narrowed to `uses` unless that is None. Notes what becomes of calls."""

    tools: Any
    owner: str
    uses: Sequence[str] | None
    called: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)

    async def call(self, server: str, tool: str, arguments: JsonObject) -> Mapping[str, Any]:
        result: ToolResult
        if self.uses is None or permits(self.uses, server, tool):
            result = await self.tools.call(server, tool, arguments)
        else:
            call = CallRequest(server, tool, arguments)
            error = NotFound(
                f"The saved tool {self.owner} may not call {_entry(server, tool)[:LONGEST_ENTRY]}. "
                f"Its uses are: {', '.join(self.uses)[:500] or 'none'}. Save it again with more."
            )
            result = await self.tools.pass_gate(call, partial(refuse, call, error))
        if result["error_code"] != "not_found" and len(self.called) < MOST_ENTRIES:
            self.called.add(_entry(server, tool))
        return self._noted(result)

    async def pass_gate(self, call: CallRequest, send: Send) -> ToolResult:
        return self._noted(await self.tools.pass_gate(call, send))

    async def module_names(self) -> list[str]:
        names: list[str] = await self.tools.module_names()
        return names

    async def module_source(self, module: str) -> str:
        source: str = await self.tools.module_source(module)
        return source

    def _noted(self, result: ToolResult) -> ToolResult:
        if not result["successful"] and len(self.failures) < MOST_FAILURES:
            name = _entry(result["provider"], result["tool"])
            self.failures.append(f"{name} ({result['outcome']}): {result['error']}"[:1000])
        return result


def narrowed(broker: Broker, tools: WatchedTools) -> Broker:
    """A tool gets nothing else of its caller's, such as a planner task's outputs."""
    hosts = broker.only_hosts
    if tools.uses is not None:
        own = _hosts_in(tools.uses)
        hosts = own if hosts is None else _shared_hosts(own, hosts)
    watched = tools if broker.tools else None
    return dataclasses.replace(broker, tools=watched, only_hosts=hosts, outputs={}, install=None)


def _checked(entry: str, server_name: Callable[[str], str]) -> str:
    try:
        if len(entry) > LONGEST_ENTRY:
            raise InvalidInput(f"it is longer than {LONGEST_ENTRY} characters")
        if entry.lower().startswith(HOST):
            return f"{HOST}{HostPattern.parse(entry[len(HOST) :])}"
        if "://" in entry:
            return f"{HOST}{HostPattern.parse(entry)}"
        with contextlib.suppress(RunwrightError):
            return f"{python_name(server_name(entry))}.*"
        server, _, tool = entry.partition(".")
        try:
            return f"{python_name(server_name(server))}.{tool}"
        except NotFound:
            if entry.count(".") > 1 or re.search(r":\d+$", entry):
                return f"{HOST}{HostPattern.parse(entry)}"
            raise
    except InvalidInput as error:
        shown = "a URL" if "://" in entry else repr(entry[:80])  # It may hold a password.
        raise InvalidInput(
            f"Can't use {shown}: {str(error).rstrip('.')}. "
            "An entry of uses is SERVER.TOOL, SERVER.* or host:api.example.com."
        ) from None


def _entry(server: str, tool: str) -> str:
    # A name with a glob's characters must stand for itself alone.
    return f"{python_name(server)}.{python_name(tool) if re.search(r'[*?[]', tool) else tool}"


def _hosts_in(uses: Sequence[str]) -> list[str]:
    return [entry.removeprefix(HOST) for entry in uses if entry.startswith(HOST)]


def _shared_hosts(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    """Patterns for what fits both lists."""
    shared = []
    for one in map(HostPattern.parse, ours):
        for other in map(HostPattern.parse, theirs):
            port = one.port or other.port
            if one.matches(other.host, port) and other.port in (None, port):
                shared.append(str(HostPattern(other.host, port)))
            elif other.matches(one.host, port):
                shared.append(str(HostPattern(one.host, port)))
    return shared


def _imports(node: ast.AST) -> list[tuple[str, str]]:
    """Each name that a statement binds, with what it stands for."""
    if isinstance(node, ast.ImportFrom):
        return [(each.asname or each.name, f"{node.module}.{each.name}") for each in node.names]
    if isinstance(node, ast.Import):
        names = ((each.asname, each.name, each.name.partition(".")[0]) for each in node.names)
        return [(alias, name) if alias else (top, top) for alias, name, top in names]
    return []


def _dotted(node: ast.AST) -> str:
    parts: list[str] = []
    while isinstance(node, ast.Attribute) and len(parts) < 4:
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""
