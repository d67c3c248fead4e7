"""Finds out which parameters a notebook has, so that a misspelt one is refused."""

import ast
import builtins
import dis
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from runwright.errors import InvalidInput

MOST_LISTED = 50
WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)
MAGIC = re.compile(r"^([ \t]*(?:\w+ *= *)?)([%!].*)$", re.MULTILINE)
PROVIDED = {*dir(builtins), "display", "get_ipython", "asyncio", "json"}
# Code that calls one of these may look a variable up by its name in a string.
LOOKUPS = {"globals", "locals", "vars", "dir", "eval"}
# A name that is stored just after one of these opcodes is an import or a function.
DEFINITIONS = ("IMPORT_", "MAKE_FUNCTION", "SET_FUNCTION")
TEXT_OR_COMMENT = re.compile(
    r"""(["'])(?:\\.|(?!\1)[^\\\n])*+\1?|`(?:\\.|[^\\`])*+`?|//[^\n]*|/\*.*?(?:\*/|\Z)""", re.DOTALL
)
SCRIPT_TOKEN = re.compile(r"[\w$]+|\S")
NAMED_IMPORT = re.compile(r"""\{([^{}]*)\}\s*from\s*["']\./parameters\b""")


@dataclass
class ParameterNames:
    listed: list[str] = field(default_factory=list)
    """The parameters that an error message lists."""
    possible: set[str] = field(default_factory=set)
    """Other names that the code may read. They are accepted too."""


def check_names(given: Collection[str], *found: ParameterNames) -> None:
    listed = list(dict.fromkeys(name for each in found for name in each.listed))
    known = set(listed).union(*(each.possible for each in found))
    if unknown := [name for name in given if name not in known]:
        has = (
            f"Its parameters are: {', '.join(listed[:MOST_LISTED])}." if listed else "It has none."
        )
        raise InvalidInput(
            f"The notebook has no parameter {', '.join(unknown)[:200]}. {has} To add one, set its "
            "default in the cell tagged parameters, or named parameters.py or parameters.ts."
        )


def python_names(
    defaults: Sequence[str], before: Sequence[str], after: Sequence[str]
) -> ParameterNames:
    """Find the names that `defaults` assign, and those that the cells `after` read unassigned."""
    declared, earlier, later = _GlobalUses(defaults), _GlobalUses(before), _GlobalUses(after)
    in_functions = (earlier.in_functions | later.in_functions) - later.stored
    inputs = {*later.read_first, *in_functions}
    free = sorted(inputs - earlier.stored - PROVIDED)
    listed = [name for name in (*declared.assigned, *free) if not name.startswith("_")]
    return ParameterNames(listed, inputs | declared.stored | declared.possible | later.possible)


def script_names(defaults: Sequence[str], others: Sequence[str]) -> ParameterNames:
    """Find the names that `defaults` export, and those that the other cells import from them."""
    names = ParameterNames([name for source in defaults for name in _exports(source)])
    for source in others:
        for imported in NAMED_IMPORT.findall(source):
            names.listed += [words[0] for each in imported.split(",") if (words := each.split())]
        if not defaults and "./parameters" in NAMED_IMPORT.sub("", source):
            names.possible.update(WORD.findall(source))
    return names


class _GlobalUses:
    """Finds how Python cells use global variables. It reads bytecode, which is in run order."""

    def __init__(self, sources: Sequence[str]) -> None:
        self.read_first: set[str] = set()
        self.in_functions: set[str] = set()
        self.stored: set[str] = set()
        self.assigned: list[str] = []
        self.possible: set[str] = set()
        for source in sources:
            code = _compiled(source) or _compiled(MAGIC.sub(r"\1...", source))
            # In a magic, or in a cell that doesn't compile, any word may be a variable.
            unread = " ".join(line for _, line in MAGIC.findall(source)) if code else source
            self.possible.update(set(WORD.findall(unread)) - self.stored)
            if code:
                self._read(code, is_cell=True)

    def _read(self, code: CodeType, *, is_cell: bool) -> None:
        looks_up, previous = not LOOKUPS.isdisjoint(code.co_names), ""
        for step in dis.get_instructions(code):
            name = step.argval
            if isinstance(name, CodeType):
                self._read(name, is_cell=False)
            elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and name not in self.stored:
                (self.read_first if is_cell else self.in_functions).add(name)
            elif step.opname in ("STORE_NAME", "STORE_GLOBAL") and is_cell:
                self.stored.add(name)
                self.assigned += [] if previous.startswith(DEFINITIONS) else [name]
            elif looks_up and step.opname == "LOAD_CONST" and isinstance(name, str):
                self.possible.update({name} - self.stored)
            previous = previous if step.opname == "EXTENDED_ARG" else step.opname


def _compiled(source: str) -> CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            code: CodeType = compile(source, "<cell>", "exec", flags, dont_inherit=True)
            return code
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _exports(source: str) -> Iterator[str]:
    """Find the names in `export const a = 1, b = 2`, `export const {a} = …` and `export {a}`."""
    tokens = SCRIPT_TOKEN.findall(TEXT_OR_COMMENT.sub("0", source))
    depth, is_export, is_pattern = 0, False, False
    for previous, token, following in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        starts_name = previous in ("const", "let", "var", ",")
        if token == "export" and previous != ".":
            depth = 0  # A bracket in a regular expression may have thrown the count off.
        if depth == 0 and token in ("export", "const", "let", "var", "import", "function"):
            is_export = "export" in (previous, token)
        elif token in "([{":
            is_pattern = is_pattern if depth else starts_name or previous == "export"
            depth += 1
        elif token in ")]}":
            depth -= 1
        elif is_export and WORD.fullmatch(token):
            is_bound = is_pattern and previous != "=" and following in (",", "}", "]", "=")
            if is_bound if depth else starts_name and following in ("=", ":", ",", ";"):
                yield token
