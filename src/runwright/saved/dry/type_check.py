"""Checks a tool's code with `ty`, against the signatures of the tools that it calls.

Python doesn't enforce annotations, and the gate converts some arguments. So most of what a type
checker says is no fault here, and only what would fail at run time is passed on.
"""

import ast
import asyncio
import contextlib
import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from runwright.errors import NotFound, RunwrightError
from runwright.names import python_name
from runwright.sandbox.access import type_checker
from runwright.sandbox.broker import Broker
from runwright.sandbox.service import Sandbox
from runwright.saved import uses
from runwright.tools.python.signatures import parameters, signature
from runwright.tools.source import SAVED, Tool
from runwright.tools.toolbox import Toolbox

LISTING_SECONDS = 10
CHECK_SECONDS = 20
MOST_PROBLEMS = 20
PLAN = "from runwright_guest.type_check import check\nreturn check(program, files)"
DIAGNOSTIC = re.compile(r"^(tool\d+\.py):(\d+):\d+: \w+\[([\w-]+)\] (.*)$", re.MULTILINE)
STUB_NAME = re.compile(r"`_of_(\w+?)_0_(\w+)`")
"""Each stub has such a name, so that a message shows whether it is about a tool."""
OWN_FUNCTION = re.compile(r"function `(each|once|call_tool|spawn)`|method `_Job\.")
ANYTHING = "from typing import Any\ndef __getattr__(name: str) -> Any: ...\n"
GIVEN_NAMES = ("asyncio", "json", "display", "get_ipython", "In", "Out", "exit", "quit", "_", "__")
MAKES_NAMES = re.compile(r"import \*|\b(globals|vars|locals|exec|setattr)\(|NameError|builtins")
ARITY = (
    *("unknown-argument", "missing-argument"),
    *("too-many-positional-arguments", "parameter-already-assigned"),
)
NEEDS_A_VALUE = ("not-subscriptable", "missing-attribute", "not-iterable", "unsupported-operator")
SCALARS = {"str": "str", "int": "float", "float": "float", "bool": "bool", "dict": "dict[Any, Any]"}


@dataclasses.dataclass(frozen=True)
class TypeReport:
    problems: list[str]
    notes: list[str]
    """What could not be checked."""


class _Module:
    """A tool's code as one module. Each of its files is a name and a text."""

    def __init__(self, files: Sequence[tuple[str, str]]) -> None:
        # To `ty`, a script block would name an environment and settings of its own.
        self.text = "\n".join(source for _, source in files).replace("# /// script", "#")
        self.tree = ast.parse(self.text)
        self._places = [(file, n) for file, text in files for n in range(1, text.count("\n") + 2)]
        self._annotations = _annotations_by_line(self.tree)
        self._may_make_names = bool(MAKES_NAMES.search(self.text))
        self.problems: dict[str, None] = {}

    def take(self, line: int, rule: str, message: str) -> None:
        """Adds a diagnostic to `problems`, unless the code may be right."""
        if rule == "unresolved-reference":
            excused = (*GIVEN_NAMES, *self._annotations[line])
            is_known = self._may_make_names or any(f"`{each}`" in message for each in excused)
            problem = None if is_known else f"{message}."
        else:
            problem = _problem(rule, message)
        if problem and len(self.problems) < MOST_PROBLEMS:
            file, number = self._places[min(line, len(self._places)) - 1]
            self.problems[f"{file}, line {number}: {problem[:500]}"] = None


async def check_types(
    sandbox: Sandbox, toolbox: Toolbox, tools: Mapping[str, Sequence[tuple[str, str]]]
) -> TypeReport:
    """Checks the files of some tools, by their names, with one start of `ty`."""
    modules = {}
    for at, files in enumerate(filter(None, tools.values())):
        # Each cell of a notebook parses, but their whole may not.
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            modules[f"tool{at}.py"] = _Module(files)
    if not modules:
        return TypeReport([], [])
    stubs, notes = await _stubs(toolbox, set(map(python_name, tools)), modules.values())
    texts = {file: module.text for file, module in modules.items()}
    variables = {"program": str(type_checker()), "files": stubs | texts}
    broker = Broker(toolbox.gate.journal.user)
    ran = await sandbox.run_plan(PLAN, broker=broker, variables=variables, timeout=CHECK_SECONDS)
    if not ran.success:
        cause = (ran.error or "").strip().rpartition("\n")[2][:300]
        return TypeReport([], [f"The type check didn't finish. {cause}"])
    for file, line, rule, message in DIAGNOSTIC.findall(ran.result):
        modules[file].take(int(line), rule, message)
    return TypeReport([each for module in modules.values() for each in module.problems], notes)


def _annotations_by_line(tree: ast.Module) -> dict[int, list[str]]:
    """Lists the names in each line's annotations, which Python may never look up."""
    names: dict[int, list[str]] = defaultdict(list)
    for node in ast.walk(tree):
        if hint := getattr(node, "annotation", None) or getattr(node, "returns", None):
            for line in range(hint.lineno, hint.end_lineno + 1):
                names[line] += re.findall(r"\w+", ast.unparse(hint))
    return names


def _problem(rule: str, message: str) -> str | None:
    """Words a diagnostic for the user, or returns None if the code may be right."""
    message = re.sub(r"(?<=\w)\*| & ~\w+", "", message)  # As in `float*` and `int & ~AlwaysFalsy`.
    is_about_tool = bool(STUB_NAME.search(message))
    shown = STUB_NAME.sub(r"`\1.\2`", message) + "."
    types = re.findall(r"`([^`]*)`", message)
    is_coroutine = any(_outline(each) == "CoroutineType" for each in types)
    is_wrong_type = rule == "invalid-argument-type"
    takes_a_value = rule in NEEDS_A_VALUE or (is_wrong_type and is_about_tool)
    is_union = any("|" in _outline(each) for each in types)
    if rule == "unused-coroutine" or (is_coroutine and takes_a_value and not is_union):
        return "A call is not awaited. Put `await` before it."
    if rule in ARITY:
        return shown if is_about_tool or OWN_FUNCTION.search(message) else None
    if is_wrong_type:
        return shown if is_about_tool and _cannot_fit(*types[-2:]) else None
    if rule in ("missing-attribute", "missing-module-member"):
        is_ours = re.match(r"Module `sandbox_py\.servers\.|Object of type `_Job`", message)
        return shown.replace("`_Job`", "`job`") if is_ours and types[-1][:2] != "__" else None
    return None


def _cannot_fit(expected: str, found: str) -> bool:
    """Says whether the gate would refuse every value of the type that was found."""
    kind = _outline(found)
    if kind != "Literal":
        # Text may be JSON that fits, and a number may be one of the choices.
        is_choice = "Literal" in expected and kind in ("int", "float", "bool")
        return kind in ("None", "int", "float", "bool", "list", "dict") and not is_choice
    try:
        (value,) = ast.literal_eval(found.removeprefix("Literal"))
    except (ValueError, SyntaxError):  # It has several values, or is a member of an enum.
        return False
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(value)
            return False
    return not isinstance(value, bytes)


def _outline(written: str) -> str:
    """Returns a type without what its brackets hold, as `list | None` for `list[int] | None`."""
    depth, kept = 0, []
    for character in re.sub(r'"(\\.|[^"\\])*"', "", written):
        depth += character == "["
        kept += [] if depth else [character]
        depth -= character == "]"
    return "".join(kept)


async def _stubs(
    toolbox: Toolbox, changing: set[str], modules: Collection[_Module]
) -> tuple[dict[str, str], list[str]]:
    """Writes a stub for each server that the code names, with only the tools that it names.

    The saved tools in `changing` may get other signatures, so any call of them passes.
    """
    named = uses.tools_in([each for one in modules for each in uses.named_in(one.text, one.tree)])
    text = "\n".join(each.text for each in modules)
    words, stubs, notes = set(re.findall(r"\w+", text)), {}, []

    async def add(module: str) -> None:
        try:
            async with asyncio.timeout(LISTING_SECONDS):
                tool_list = await toolbox.tool_list(module)
        except NotFound:  # Importing it, or saving its name in `uses`, says so.
            return
        except (RunwrightError, TimeoutError):
            notes.append(f"{module} can't be reached, so the calls of its tools weren't checked.")
            return
        lines = ["from typing import Any, Literal"]
        for word in sorted(words):
            if module == SAVED and word in changing:
                lines.append(f"{word}: Any")
            elif word.isidentifier() and (tool := tool_list.find(word)):
                lines += [_stub(stub := f"_of_{module}_0_{word}", tool, text), f"{word} = {stub}"]
        stubs[module] = "\n".join(lines)

    await asyncio.gather(*map(add, {module for module, _ in named if module.isidentifier()}))
    files = {f"sandbox_py/servers/{module}.pyi": stub for module, stub in stubs.items()}
    imports = "".join(f"from . import {module} as {module}\n" for module in stubs)
    return files | {"sandbox_py/servers/__init__.pyi": imports + ANYTHING}, notes


def _stub(function: str, tool: Tool, text: str) -> str:
    """Declares a tool with the outer types of its parameters. Its result may have any shape."""
    written = signature("f", dataclasses.replace(tool, output_schema=None))
    (node,) = ast.parse(f"def {written}: ...").body
    assert isinstance(node, ast.FunctionDef)
    listed = node.args.args
    # Code may give a parameter such as `from` by its exact name, which no stub can declare.
    renamed = (each.name for each in parameters(tool) if each.name != each.identifier)
    is_loose = any(re.search(rf"""["']{re.escape(each)}["']""", text) for each in renamed)
    required = 0 if is_loose else len(listed) - len(node.args.defaults)
    declared = [
        f"{each.arg}: {_outer_type(each.annotation)}" + ("" if at < required else " | None = ...")
        for at, each in enumerate(listed)
    ]
    declared += ["**_more: Any"] if node.args.kwarg or is_loose else []
    return f"async def {function}({', '.join(declared)}) -> dict[str, Any]: ..."


def _outer_type(node: ast.expr | None) -> str:
    match node:
        case ast.BinOp(left, _, right):
            return f"{_outer_type(left)} | {_outer_type(right)}"
        case ast.Subscript(ast.Name("Literal")) if not re.search(r"\d\.\d", ast.unparse(node)):
            return ast.unparse(node)
        case ast.Subscript(ast.Name("list")):
            return "list[Any]"
        case ast.Dict():
            return SCALARS["dict"]
        case ast.Constant(None):
            return "None"
        case ast.Name(name):
            return SCALARS.get(name, "Any")
    return "Any"
