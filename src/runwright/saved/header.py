"""Checks that a tool's PEP 723 block asks for nothing that its installation would ignore."""

import re
import sys

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from runwright.errors import InvalidInput
from runwright.sandbox.python import UserPython
from runwright.saved import code

# These programs' settings have no effect on what is installed or how the code runs.
HARMLESS_TOOLS = "basedpyright black coverage isort mypy pylint pyrefly pyright pytest ruff ty"
MISSPELT_OPENING = re.compile(r"^# ?/// ?(script|pyproject) *$", re.MULTILINE | re.IGNORECASE)
PIN = 'pin versions in dependencies, as in "six==1.17.0". Saving locks the others'
ADVICE_BY_UV_KEY = {
    "sources": "publish the package on an index, or put its code into the tool",
    "exclude-newer|constraint|override|resolution|prerelease": PIN,
    "index|find-links": "name the index in your user's uv.toml, or in UV_INDEX",
}


def read_header(text: str) -> str | None:
    """Gives the block's `requires-python`, and refuses the settings of other installers."""
    document, start, end = code.find_block(text.split("\n"))
    if start == end:
        misspelt = (found[0].rstrip() for found in MISSPELT_OPENING.finditer(text))
        if line := next((each for each in misspelt if each != code.OPENING), None):
            raise InvalidInput(f"`{line}` opens no script block. Write `{code.OPENING}`.")
    block = document.unwrap()
    for name, table in block.get("tool", {}).items():
        if table and name not in ("runwright", *HARMLESS_TOOLS.split()):
            raise InvalidInput(_refusal(name, table))
    required = block.get("requires-python")
    try:
        return None if required is None else str(SpecifierSet(str(required)))
    except InvalidSpecifier:
        raise InvalidInput('In the script block, write requires-python = ">=3.11".') from None


def check_no_block(filename: str, source: str) -> None:
    """Refuses a script block in a notebook's cell, where it would be only a comment."""
    if source.lstrip().startswith(f"{code.OPENING}\n"):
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
