"""A tool as a Python file: its `main`, and the PEP 723 block with its packages and settings."""

import ast
import re
import sys
import textwrap
import warnings
from importlib.util import decode_source
from itertools import takewhile
from pathlib import Path
from typing import Any

import tomlkit
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from pydantic import ByteSize, ValidationError
from tomlkit.exceptions import TOMLKitError

from runwright.errors import InvalidInput, LimitExceeded, describe_problems
from runwright.sandbox.package_names import python_requirement
from runwright.sandbox.python import UserPython
from runwright.saved.records import FileSettings
from runwright.unicode import with_lf, without_surrogates

OPENING, CLOSING = "# /// script", "# ///"
ANY_OPENING = re.compile(r"# /// [a-zA-Z0-9-]+\s*$")
BLOCK_KEYS = ("dependencies", "requires-python", "tool")
MAX_PACKAGES = 100
MAX_BLOCK_LINES = 1000
NO_MAIN = (
    "The code has no function main. Write it as `async def main(month: str) -> dict:` at the top "
    "level: its parameters are the tool's, and what it returns is the result."
)
# These programs' settings have no effect on what is installed or how the code runs.
HARMLESS_TOOLS = "basedpyright black coverage isort mypy pylint pyrefly pyright pytest ruff ty"
MISSPELT_OPENING = re.compile(r"^# ?/// ?(script|pyproject) *$", re.MULTILINE | re.IGNORECASE)
PIN = 'pin versions in dependencies, as in "six==1.17.0". Saving locks the others'
ADVICE_BY_UV_KEY = {
    "sources": "publish the package on an index, or put its code into the tool",
    "exclude-newer|constraint|override|resolution|prerelease": PIN,
    "index|find-links": "name the index in your user's uv.toml, or in UV_INDEX",
}


def read_source(path: Path, limit: ByteSize) -> str:
    """Read a file as Python does, which honours a coding comment."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InvalidInput(f"Can't read {path}: {error.strerror}.") from None
    if len(data) > limit:
        raise LimitExceeded(f"{path} is larger than {limit.human_readable()} (--source-limit).")
    try:
        return decode_source(data)
    except (SyntaxError, UnicodeError):
        raise InvalidInput(f"{path} is not text in UTF-8. Save it in that encoding.") from None


def tidied(code: str) -> str:
    """Remove the byte-order mark, CRLF line ends or indent that an editor or model may add."""
    code = with_lf(without_surrogates(code).removeprefix("\ufeff"))
    return textwrap.dedent(code) if code.lstrip("\n")[:1] in (" ", "\t") else code


def parse(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except SyntaxError as error:
        line = f" on line {error.lineno}" if error.lineno else ""
        raise InvalidInput(f"The code has a syntax error{line}: {error.msg}.") from None
    except (ValueError, RecursionError, MemoryError):
        raise InvalidInput("The code is no Python text, or is nested too deeply.") from None


def check_code(code: str) -> ast.Module:
    """Parse a module, and check that it defines `main` and doesn't call it at the top level."""
    tree = parse(tidied(code))
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    if not any(isinstance(each, functions) and each.name == "main" for each in tree.body):
        raise InvalidInput(NO_MAIN)
    for each in tree.body:
        is_call = isinstance(each, ast.Expr | ast.Assign) and each.value
        if is_call and any(map(_calls_main, ast.walk(each))):
            raise InvalidInput(
                f"Line {each.lineno} calls main, so each call of the tool would run it twice. "
                'Remove the line, or put it under `if __name__ == "__main__":`.'
            )
    return tree


def read_block(code: str) -> tuple[list[str], str | None, FileSettings]:
    """Return the packages, `requires-python` and settings in a module's script block.

    Refuses anything in it that the installation would ignore.
    """
    document, start, end = find_block(code.split("\n"))
    if start == end:
        misspelt = (found[0].rstrip() for found in MISSPELT_OPENING.finditer(code))
        if line := next((each for each in misspelt if each != OPENING), None):
            raise InvalidInput(f"`{line}` opens no script block. Write `{OPENING}`.")
    block = document.unwrap()
    if unknown := [key for key in block if key not in BLOCK_KEYS]:
        raise InvalidInput(
            f"The script block has the unknown key {unknown[0][:80]!r}. It takes dependencies and "
            "requires-python, and description, uses and timeout under [tool.runwright]."
        )
    packages, tools = block.get("dependencies", []), block.get("tool", {})
    if not isinstance(packages, list) or not all(isinstance(each, str) for each in packages):
        raise InvalidInput('In the script block, write dependencies = ["pandas", "pypdf>=5"].')
    if len(packages) > MAX_PACKAGES:
        raise LimitExceeded(f"A tool names at most {MAX_PACKAGES} packages.")
    ours = tools.get("runwright", {}) if isinstance(tools, dict) else tools
    packages = sorted({str(python_requirement(each)) for each in packages})
    settings = file_settings(ours, "[tool.runwright]")
    for name, table in tools.items():
        if table and name not in ("runwright", *HARMLESS_TOOLS.split()):
            raise InvalidInput(_refusal(name, table))
    required = block.get("requires-python")
    try:
        return packages, None if required is None else str(SpecifierSet(str(required))), settings
    except InvalidSpecifier:
        raise InvalidInput('In the script block, write requires-python = ">=3.11".') from None


def file_settings(given: Any, place: str) -> FileSettings:
    try:
        return FileSettings.model_validate(given)
    except ValidationError as error:
        problems = describe_problems(error).replace("Unknown argument", "Unknown setting")
        raise InvalidInput(
            f"In {place}: {problems}. It takes description, uses and timeout."
        ) from None


def with_settings(code: str, settings: FileSettings) -> str:
    """Return the module with these settings in its script block, and all else unchanged."""
    lines = code.split("\n")
    block, start, end = find_block(lines)
    written = block.unwrap().get("tool", {}).get("runwright", {})
    wanted = settings.model_dump(exclude_defaults=True)
    if not (changed := {key: value for key, value in wanted.items() if written.get(key) != value}):
        return code
    tools = block.setdefault("tool", tomlkit.table(is_super_table=True))
    ours = tools.setdefault("runwright", tomlkit.table())
    for key, value in changed.items():
        ours[key] = value
    comments = [f"# {line}" if line else "#" for line in block.as_string().strip().split("\n")]
    # Without an empty line, a new block would run on into a block of another type below it.
    below = takewhile(lambda line: line.startswith("#"), lines[end:])
    gap = [""] if start == end and CLOSING in map(str.rstrip, below) else []
    return "\n".join([*lines[:start], OPENING, *comments, CLOSING, *gap, *lines[end:]])


def find_block(lines: list[str]) -> tuple[tomlkit.TOMLDocument, int, int]:
    """Return the parsed script block, and the indexes of its first line and the one after it.

    If there is no block, both indexes are the place for a new one.
    """
    quoted = _lines_in_strings("\n".join(lines))
    starts = [at for at, line in enumerate(lines) if line.rstrip() == OPENING and at not in quoted]
    if not starts:
        place = int(lines[0].startswith("#!"))
        return tomlkit.document(), place, place
    if len(starts) > 1:
        raise InvalidInput(f"Line {starts[1] + 1} opens a second script block. Keep one.")
    start, end = starts[0], _end_of_block(lines, starts[0])
    text = "".join(line[1:].removeprefix(" ") + "\n" for line in lines[start + 1 : end])
    try:
        return tomlkit.parse(text), start, end + 1
    except (TOMLKitError, RecursionError) as error:
        if inner := next((at for at in range(start + 1, end) if ANY_OPENING.match(lines[at])), 0):
            raise InvalidInput(
                f"Line {inner + 1} opens a block inside the script block. End the script block "
                f"with `{CLOSING}` and an empty line."
            ) from None
        raise InvalidInput(
            f"The script block on line {start + 1} is no TOML: {str(error)[:200]}."
        ) from None


def _end_of_block(lines: list[str], start: int) -> int:
    """Finds the last `# ///` in the comment lines that follow the opening, as PEP 723 asks."""
    end = None
    for at, line in enumerate(lines[start + 1 : start + MAX_BLOCK_LINES], start + 1):
        is_content = line.rstrip() == "#" or line.startswith("# ")
        # Before the first `# ///`, an empty line or a missing space is an evident slip.
        if not is_content and (end or line.strip()[:1] not in ("", "#")):
            break
        end = at if line.rstrip() == CLOSING else end
    if end is None:
        raise InvalidInput(f"The script block on line {start + 1} has no end. Add `{CLOSING}`.")
    return end


def _lines_in_strings(code: str) -> set[int]:
    """The indexes of the lines that continue a string, and so only look like comments."""
    nodes = ast.walk(parse(code)) if OPENING in code else ()
    strings = [node for node in nodes if isinstance(node, ast.Constant)]
    return {at for node in strings for at in range(node.lineno, node.end_lineno or 0)}


def _calls_main(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "main"


def check_no_block(filename: str, source: str) -> None:
    """Refuses a script block in a notebook's cell, where it would be only a comment."""
    if source.lstrip().startswith(f"{OPENING}\n"):
        raise InvalidInput(
            f"A notebook doesn't follow the script block in {filename}. Remove the block, and "
            "list its packages in a cell named requirements.txt, or with `%pip install`."
        )


def check_python(required: str, python: UserPython | None) -> None:
    """Raises unless the Python that runs tools fits `requires-python`."""
    if python:  # Its patch release is unknown, so any patch release may satisfy the range.
        version = python.version.removesuffix("t")
        releases = [f"{version}.{patch}" for patch in range(100)]
    else:
        releases = [version := ".".join(map(str, sys.version_info[:3]))]
    if not any(map(SpecifierSet(required).contains, releases)):
        raise InvalidInput(
            f"The tool requires Python {required[:80]}, and would run on {version}. Change "
            "requires-python in its script block, or give --python an environment that fits."
        )


def _refusal(name: str, table: object) -> str:
    if name != "uv" or not isinstance(table, dict):
        return (
            f"runwright doesn't follow [tool.{name[:80]}] in the script block. Remove it. Packages "
            "go in dependencies, and description, uses and timeout in [tool.runwright]."
        )
    key = str(next(iter(table)))
    fits = (advice for pattern, advice in ADVICE_BY_UV_KEY.items() if re.search(pattern, key))
    advice = next(fits, "set it in your user's uv.toml if every install should follow it")
    return f"runwright doesn't follow {key[:80]} in [tool.uv]. Remove it, and {advice}."
