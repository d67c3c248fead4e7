"""Compiles a plan, which is a script that may also `await` and `return`.

It becomes the body of a function whose variables are global. The syntax tree is wrapped, not the
text, so lines and strings stay as they were written.
"""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

FILENAME = "plan.py"
# This is enough to walk the deepest tree that Python compiles, such as a sum of 3,000 terms.
WALK_RECURSION_LIMIT = 7000


def compile_plan(source: str, namespace: dict[str, Any]) -> Callable[[], Any]:
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(WALK_RECURSION_LIMIT)
    try:
        return _compile_plan(source, namespace)
    finally:
        sys.setrecursionlimit(usual)


def _compile_plan(source: str, namespace: dict[str, Any]) -> Callable[[], Any]:
    try:
        statements = ast.parse(source, FILENAME).body
    except SyntaxError as error:
        raise error.with_traceback(None) from None
    futures = [each for each in statements if getattr(each, "module", "") == "__future__"]
    script = ast.Module([each for each in statements if each not in futures], [])
    top_level = _TopLevel()
    body = ast.fix_missing_locations(top_level.visit(script)).body

    # A plan that starts its own event loop must not find ours running.
    header = "def"
    try:
        function = _compiled(header, futures, body)[1]
    except SyntaxError:
        header = "async def"
        function = _compiled(header, futures, body)[1]
    if function.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
        raise TypeError("A plan gives its result with return, not with yield.")

    names = {*function.co_varnames, *function.co_cellvars, *top_level.declared}
    if "nonlocal" in source:  # `nonlocal` needs a variable that is local to the function.
        for node in ast.walk(script):
            names -= set(node.names) if isinstance(node, ast.Nonlocal) else set()
    variables = sorted(filter(str.isidentifier, names))
    if variables:
        body = [ast.fix_missing_locations(ast.Global(variables)), *body]
    for call in top_level.calls_of_locals:
        template = f"{{k: v for k, v in globals().items() if k in {variables!r}}}"
        call.args = [_parsed(template, call).value]
    defined: dict[str, Any] = {}
    exec(_compiled(header, futures, body)[0], namespace, defined)
    plan: Callable[[], Any] = defined["plan"]
    return plan


def _compiled(
    header: str, futures: list[ast.stmt], body: list[ast.stmt]
) -> tuple[CodeType, CodeType]:
    """Returns the code of a module that defines the plan's function, and that function's code."""
    tree: Any = ast.parse(f"{header} plan(): pass")
    tree.body[0].body = body or tree.body[0].body
    tree.body[:0] = futures
    module = compile(tree, FILENAME, "exec", dont_inherit=True)
    return module, next(each for each in module.co_consts if isinstance(each, CodeType))


def _parsed(statement: str, place: ast.AST) -> Any:
    tree = ast.parse(statement).body[0]
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree


class _TopLevel(ast.NodeTransformer):
    """Rewrites the statements that a script may have at its top level, but a function may not."""

    def __init__(self) -> None:
        self.declared: set[str] = set()
        self.calls_of_locals: list[ast.Call] = []

    def _skip(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = _skip

    def visit_Global(self, node: ast.Global) -> Any:
        self.declared.update(node.names)
        return _parsed("pass", node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        self.generic_visit(node)
        if node.value is None:
            return _parsed("pass", node)
        return ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if node.names[0].name != "*":
            return node
        return _parsed(f"exec({ast.unparse(node)!r}, globals())", node)

    def visit_Call(self, node: ast.Call) -> Any:
        if getattr(node.func, "id", "") not in ("locals", "vars") or node.args:
            return self.generic_visit(node)
        self.calls_of_locals.append(call := _parsed("{}.__class__()", node).value)
        return call
