"""What a check is, for runs and evals alike: Python that is given an answer, and may raise."""

import ast
import textwrap
import warnings

from runwright.json_values import JsonObject
from runwright.runs.fenced import take_code

_RUN_OR_PARSE = {"exec", "eval", "compile", "parse", "literal_eval", "loads"}


def syntax_problem(source: str) -> str | None:
    """Why the source can't run, if it can't."""
    try:
        _compile(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error) or "it is nested too deeply"
    return None


def check_variables(text: str, *, as_code: bool) -> JsonObject:
    code = take_code(text)
    return {"answer": code if as_code else text, "code": code, "full_answer": text}


def wants_code(check: str) -> bool:
    """Whether it runs or parses `answer` as it comes, which no text with a fence would survive."""
    tree = _compile(check, ast.PyCF_ONLY_AST)
    assert isinstance(tree, ast.AST)
    found = False
    for node in ast.walk(tree):
        match node:
            case ast.Name(id="answer", ctx=ast.Store()):
                return False
            case ast.Call(
                func=ast.Name(id=name) | ast.Attribute(attr=name),
                args=[
                    ast.Name(id="answer")
                    | ast.Call(func=ast.Attribute(value=ast.Name(id="answer"), attr="strip")),
                    *_,
                ],
            ):
                found |= name in _RUN_OR_PARSE
    return found


def _compile(source: str, flags: int = 0) -> object:
    source = textwrap.dedent(source.replace("\r\n", "\n"))
    with warnings.catch_warnings(action="ignore"):
        return compile(source, "check", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
