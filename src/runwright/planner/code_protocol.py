"""Reads the calls of a model that writes them as text, mostly as a fenced block of Python.

A block that only calls the planner's functions, with literal arguments, stands for those calls. Any
other block is code to run. The code is only parsed here, and runs in the sandbox.
"""

import ast
import contextlib
import json
import re
import sys
import textwrap
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from runwright.runs.answers import code_blocks

Functions = Mapping[str, Sequence[str]]
"""The names of each function's parameters."""
WrittenCall = tuple[str, Any]
"""A function's name, and its arguments."""

NEXT_CALL = "next_call"
"""The key, in the value that code returns, that names the function with which the code ended."""
ENDS_CODE = ("search_tools", "read_result", "ask_user", "finish", "fail")
ASYNC_HELPERS = ("call_tool", "spawn")
UNPARSABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
MAX_UNFENCED_LINES = 200


def fenced_code(text: str) -> str | None:
    block = code_blocks(text)[0]
    return None if block == text else textwrap.dedent(block)


def written_calls(text: str, functions: Functions) -> list[WrittenCall]:
    """Finds calls such as `finish("Done.")` or `{"name": "finish", ...}`, fenced or not."""
    if (code := fenced_code(text)) and (calls := _literal_calls(code, functions)):
        return calls
    names = "|".join(functions)
    if start := re.search(
        rf'(?:<tool_call>|\A)[\s\[]*(?={{\s*"name":\s*"({names})")', code or text
    ):
        with contextlib.suppress(*UNPARSABLE):
            call, _ = json.JSONDecoder().raw_decode(code or text, start.end())
            return [(start[1], call.get("arguments") or call.get("parameters") or {})]
    if not code and (start := re.search(rf"^({names})\(", text, re.MULTILINE)):
        lines = text[start.start() :].splitlines()[:MAX_UNFENCED_LINES]
        while lines:  # Prose may follow the call.
            if calls := _literal_calls("\n".join(lines), functions):
                return calls
            lines.pop()
    return []


def as_plan(code: str, functions: Functions, modules: Collection[str]) -> str:
    """Rewrites a model's script so that the sandbox can run it as a plan.

    The script gets the imports of its tool modules, may call tools without `await`, and returns its
    last expression. A call of `finish` or the like is returned, for the planner to make.
    """
    try:
        tree = ast.parse(code)
        before = ast.dump(tree)
        _qualify_tools(tree, modules)
        used = _tool_modules(tree, modules)
        is_async = any(
            isinstance(node, ast.Await | ast.AsyncFunctionDef)
            or getattr(node, "id", "") == "asyncio"
            for node in ast.walk(tree)
        )
        _EndingCalls(functions).visit(tree)
        if not is_async:
            _BlockingCalls(used).visit(tree)
        match tree.body:
            case [*_, ast.Expr(ast.Call(ast.Name("print")))]:
                pass
            case [*_, ast.Expr(value)]:
                tree.body[-1] = ast.Return(value)
        _import_modules(tree, used)
        return code if ast.dump(tree) == before else ast.unparse(tree)
    except UNPARSABLE:
        return code  # The sandbox reports it.


def next_call(code: str, returned: Any) -> WrittenCall | None:
    """Returns the call that ended a plan from `as_plan`. Ignores data that only looks like one."""
    name = returned.get(NEXT_CALL) if isinstance(returned, dict) else None
    if name not in ENDS_CODE or f"{NEXT_CALL!r}: {name!r}" not in code:
        return None
    return name, {key: value for key, value in returned.items() if key != NEXT_CALL}


def _qualify_tools(tree: ast.Module, modules: Collection[str]) -> None:
    """Turns `from files import read` and `read(path)` into `files.read(path)`."""
    tools: dict[str, tuple[str, str]] = {}
    for statement in list(tree.body):
        match statement:
            case ast.ImportFrom(str(source), aliases) if aliases[0].name != "*":
                if source in modules and source not in sys.stdlib_module_names:
                    tools |= {each.asname or each.name: (source, each.name) for each in aliases}
                    tree.body.remove(statement)
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name(name)) if name in tools:
                node.func = ast.Attribute(ast.Name(tools[name][0], ast.Load()), tools[name][1])


def _tool_modules(tree: ast.Module, modules: Collection[str]) -> list[str]:
    """Lists the tool modules that the code uses, unless a variable or an import hides them."""
    used, hidden = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(name, ast.Load()):
                used.add(name)
            case ast.Name(name) | ast.arg(name):
                hidden.add(name)
            case ast.Import(aliases):
                hidden |= {alias.name for alias in aliases} & sys.stdlib_module_names
            case ast.ImportFrom(str(source), aliases):
                if source.partition(".")[0] in sys.stdlib_module_names:
                    hidden |= {alias.asname or alias.name for alias in aliases}
    return sorted(used.intersection(modules) - hidden)


def _import_modules(tree: ast.Module, modules: list[str]) -> None:
    """Replaces `import files` and `from tools import files` with the import that works."""
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            statement.names = [alias for alias in statement.names if alias.name not in modules]
    tree.body = [each for each in tree.body if getattr(each, "names", True)]
    if modules:
        tree.body.insert(0, ast.ImportFrom("sandbox_py.servers", [*map(ast.alias, modules)], 0))


def _literal_calls(code: str, functions: Functions) -> list[WrittenCall]:
    calls = []
    try:
        for statement in ast.parse(code).body:
            match statement:
                case ast.Expr(ast.Call(ast.Name(name)) as call) if name in functions:
                    given = _arguments(call, functions[name]).items()
                    calls.append((name, {key: ast.literal_eval(value) for key, value in given}))
                case _:
                    return []
        json.dumps(calls)
    except (*UNPARSABLE, TypeError):
        return []
    return calls


def _arguments(call: ast.Call, parameters: Sequence[str]) -> dict[str, ast.expr]:
    if len(call.args) > len(parameters):
        raise ValueError("too many arguments")
    named = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return dict(zip(parameters, call.args, strict=False)) | named


class _EndingCalls(ast.NodeTransformer):
    """Turns `finish(total)` into `return {"next_call": "finish", "summary": total}`."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            return node  # A return there wouldn't end the plan.
        if not isinstance(node, ast.Expr | ast.Assign | ast.Return):
            return self.generic_visit(node)
        for call in ast.walk(node):
            match call:
                case ast.Call(ast.Name(name)) if name in ENDS_CODE:
                    given = _arguments(call, self._functions[name])
                    keys: list[Any] = [ast.Constant(key) for key in (NEXT_CALL, *given)]
                    return ast.Return(ast.Dict(keys, [ast.Constant(name), *given.values()]))
        return node


class _BlockingCalls(ast.NodeTransformer):
    """Turns `files.read(path)` into `asyncio.run(files.read(path))`."""

    def __init__(self, modules: Collection[str]) -> None:
        self._modules = modules

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node.func:
            case ast.Attribute(ast.Name(name)) if name in self._modules:
                pass
            case ast.Name(name) if name in ASYNC_HELPERS:
                pass
            case _:
                return node
        return ast.Call(ast.Attribute(ast.Name("asyncio"), "run"), [node], [])
