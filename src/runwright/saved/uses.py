"""A saved tool's `uses`: the tools, hosts and folders that it may use.

An entry is `SERVER.TOOL`, in which the tool may be a glob, `host:HOST[:PORT]` or `mount:DIR[:rw]`.
"""

import ast
import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from http import HTTPMethod
from typing import Any, Protocol

from runwright.errors import InvalidInput, LimitExceeded, NotFound, RunwrightError
from runwright.gate.effect import NOTICE, Effect, Stage
from runwright.gate.policy import is_in_uses
from runwright.gate.results import ToolResult
from runwright.names import python_name
from runwright.rights import HOST, MOUNT, Mount
from runwright.saved.records import Definition
from runwright.settings.hosts import HostPattern

MAX_ENTRIES = 500
MAX_ENTRY_LENGTH = 300
MAX_FAILURES = 20
SERVERS = "sandbox_py.servers"
URL = re.compile(r"""["'`]https?://([\w.:\[\]-]+)[/?"'`]""")
CALL_BY_NAME = re.compile(
    r"""\b(?:call_tool|callTool)\(\s*["']([^"'\n]+)["'],\s*["']([^"'\n]+)["']"""
)
SCRIPT_IMPORT = re.compile(r"""\bimport\s*\{([\w\s,$]*)\}\s*from\s*["']runwright/servers["']""")


class MadeCall(Protocol):
    provider: str
    tool: str
    outcome: Any


def checked(entries: Sequence[str], server_name: Callable[[str], str]) -> list[str]:
    """Validate and normalize entries. A server's name means all its tools, and a URL its host."""
    if isinstance(entries, str) or len(entries) > MAX_ENTRIES:
        raise LimitExceeded(f'uses is a list of at most {MAX_ENTRIES}, such as ["slack.*"].')
    return sorted({_checked(entry.strip(), server_name) for entry in entries if entry.strip()})


def of_calls(calls: Iterable[MadeCall]) -> list[str]:
    """Return the entries that cover the calls in a journal."""
    return sorted(
        {
            HOST + call.provider
            if call.tool in HTTPMethod.__members__
            else _entry(call.provider, call.tool)
            for call in calls
            if call.outcome != "refused" and (call.provider, call.tool) != NOTICE
        }
    )


def named_in(code: str, tree: ast.Module | None) -> list[str]:
    """Return an entry for each tool and host that the code mentions."""
    found = {_entry(*names) for names in CALL_BY_NAME.findall(code)}
    for clause in ",".join(SCRIPT_IMPORT.findall(code)).split(","):
        if words := clause.split():  # It is `files`, or `files as disk`.
            calls = re.findall(rf"(?<![\w.]){re.escape(words[-1])}\s*\.(\w+)\(", code)
            found |= {f"{words[0]}.{function}" for function in calls}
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


def covers(uses: Sequence[str], entry: str) -> bool:
    if entry.startswith(HOST):
        wanted = HostPattern.parse(entry.removeprefix(HOST))
        hosts = (each.removeprefix(HOST) for each in uses if each.startswith(HOST))
        return any(HostPattern.parse(each).overlaps(wanted) for each in hosts)
    return is_in_uses(uses, *entry.split(".", 1))


def tools_in(uses: Sequence[str]) -> list[tuple[str, str]]:
    """Return the tool entries, each as a server's module name and a glob."""
    parts = (entry.partition(".") for entry in uses if not entry.startswith((HOST, MOUNT)))
    return [(module, glob) for module, _, glob in parts]


def mounts_in(uses: Sequence[str]) -> list[str]:
    return [entry.removeprefix(MOUNT) for entry in uses if entry.startswith(MOUNT)]


def keeps_state(definition: Definition) -> bool:
    """Say whether the code gets `state` or `each` from `sandbox_py`."""
    code = definition.code
    imported = " ".join(re.findall(r"\bfrom\s+sandbox_py\s+import\s*(\([^)]*\)|(?:\\\n|.)*)", code))
    modules = "|".join(["sandbox_py", *re.findall(r"\bsandbox_py\s+as\s+(\w+)", code)])
    names = code if "*" in imported else imported
    return bool(
        re.search(r"\b(state|each)\b", names) or re.search(rf"\b({modules})\.(state|each)\b", code)
    )


def reads_since(definition: Definition) -> bool:
    """Say whether the code reads `job.since`, so that a tick takes up the work of a failed one."""
    names = "|".join(["job", *re.findall(r"\bjob\s+as\s+(\w+)", definition.code)])
    return bool(re.search(rf"\b({names})\.since\b", definition.code))


def item_handlers(definition: Definition) -> set[str]:
    """Return the functions that the code gives to `each` by name."""
    if definition.is_notebook:
        return set(
            re.findall(r"\beach\(.*?,\s*(\w+)\s*(?:,\s*key\b|\)\s*$)", definition.code, re.M)
        )
    calls = (node for node in ast.walk(ast.parse(definition.code)) if isinstance(node, ast.Call))
    functions = [
        function
        for call in calls
        if ast.unparse(call.func).rpartition(".")[2] == "each"
        for function in (*call.args[1:2], *(k.value for k in call.keywords if k.arg == "function"))
    ]
    return {function.id for function in functions if isinstance(function, ast.Name)}


@dataclass
class CallLog:
    """A stage of the gate that notes what a tool's code has used, and which of its calls failed."""

    next: Stage
    used: set[str] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)
    """The calls that are in flight, or that were cut off."""

    async def __call__(self, effect: Effect) -> ToolResult:
        name = _entry(effect.server, effect.tool)
        name = f"{effect.server}.{effect.tool}" if effect.kind == "request" else name
        self.unanswered.append(name)
        result = await self.next(effect)
        self.unanswered.remove(name)
        entry, refusal = (name, "not_found")
        if effect.kind == "request":
            entry, refusal = (HOST + effect.server, "invalid_input")
        is_used = effect.kind != "notice" and result["error_code"] != refusal
        if is_used and len(self.used) < MAX_ENTRIES:
            self.used.add(entry)
        if not result["successful"] and len(self.failures) < MAX_FAILURES:
            self.failures.append(f"{name} ({result['outcome']}): {result['error']}"[:1000])
        return result


def _checked(entry: str, server_name: Callable[[str], str]) -> str:
    try:
        if len(entry) > MAX_ENTRY_LENGTH:
            raise InvalidInput(f"it is longer than {MAX_ENTRY_LENGTH} characters")
        if entry.lower().startswith(HOST):
            return f"{HOST}{HostPattern.parse(entry[len(HOST) :])}"
        if entry.lower().startswith(MOUNT):
            if not (folder := entry[len(MOUNT) :].strip()).startswith(("/", "~")):
                raise InvalidInput("a folder starts with / or ~")
            return f"{MOUNT}{Mount.parse(folder).resolved()}"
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
            "An entry of uses is SERVER.TOOL, SERVER.*, host:api.example.com or mount:DIR[:rw]."
        ) from None


def _entry(server: str, tool: str) -> str:
    # A tool whose name has glob characters gets its Python name, so that it matches no other.
    return f"{python_name(server)}.{python_name(tool) if re.search(r'[*?[]', tool) else tool}"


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
