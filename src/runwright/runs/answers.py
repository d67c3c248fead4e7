"""Takes the code out of a model's answer, and prepares the checks that judge an answer.

A check, in runs and evals alike, is Python that is given the answer and raises to reject it.
"""

import ast
import re
import textwrap
import warnings

from runwright.json_values import JsonObject

PYTHON = ("python", "python3", "py")
_DEFINITION = re.compile(r"^(async def|def|class) ", re.MULTILINE)
# Models also open a fence at the end of a sentence, and close one right after their last code.
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^\s`]) ?(```python\r?\n|```\s*\Z)")
_RUN_OR_PARSE = {"exec", "eval", "compile", "parse", "literal_eval", "loads"}


def take_code(answer: str) -> str:
    """Returns the first code block that defines something, or else the first block."""
    blocks = code_blocks(answer)
    return next(filter(_DEFINITION.search, blocks), blocks[0])


def code_blocks(answer: str) -> list[str]:
    """Returns the blocks marked as Python, or else all blocks, or else the whole answer."""
    if "```" not in answer and "~~~" not in answer:
        return [answer]
    from markdown_it import MarkdownIt

    # A reasoning model's drafts come before this tag.
    final = _FENCE_AFTER_TEXT.sub(r"\n\1", answer.rpartition("</think>")[2])
    tokens = MarkdownIt("zero").enable(["fence", "list", "code"]).disable("inline").parse(final)
    fences = [token for token in tokens if token.type == "fence" and token.content.strip()]
    python = [fence for fence in fences if fence.info.lower().strip().partition(" ")[0] in PYTHON]
    return [fence.content for fence in python or fences] or [answer]


def syntax_problem(source: str) -> str | None:
    """Returns why the source doesn't compile, or None if it does."""
    try:
        _compile(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error) or "it is nested too deeply"
    return None


def check_variables(text: str, *, as_code: bool) -> JsonObject:
    """Returns the variables that a check gets. With `as_code`, `answer` is only the code."""
    code = take_code(text)
    return {"answer": code if as_code else text, "code": code, "full_answer": text}


def wants_code(check: str) -> bool:
    """Says whether a check runs or parses `answer` directly, which would fail on a fence."""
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
