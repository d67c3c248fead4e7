"""The filenames of cells, which decide their language and whether they list dependencies."""

import re
from collections.abc import Callable

from runwright.errors import InvalidInput
from runwright.notebooks.model import Language

PACKAGE_JSON = "package.json"
REQUIREMENTS = "requirements.txt"
DEPENDENCY_FILES = (PACKAGE_JSON, REQUIREMENTS)

LANGUAGES: dict[str, Language] = {
    **dict.fromkeys(("ts", "cts", "mts"), "typescript"),
    **dict.fromkeys(("js", "cjs", "mjs"), "javascript"),
    "py": "python",
}
EXTENSIONS: dict[Language, str] = {"typescript": "ts", "javascript": "js", "python": "py"}
CODE_FILE = re.compile(rf"[A-Za-z0-9_-]{{1,200}}\.({'|'.join(LANGUAGES)})")


def check_filename(filename: str) -> None:
    if filename not in DEPENDENCY_FILES and not CODE_FILE.fullmatch(filename):
        raise InvalidInput(
            f"{filename[:80]!r} is not a valid filename. Use letters, digits, _ and -, then one of "
            f".{' .'.join(LANGUAGES)}; or {PACKAGE_JSON} or {REQUIREMENTS} to list dependencies."
        )


def language_of(filename: str) -> Language:
    """The language of a code cell, or the one whose packages a dependency cell lists."""
    if filename in DEPENDENCY_FILES:
        return "python" if filename == REQUIREMENTS else "javascript"
    return LANGUAGES[filename.rpartition(".")[2]]


def dependency_file(language: Language) -> str:
    return REQUIREMENTS if language == "python" else PACKAGE_JSON


def numbered_filename(language: Language, number: int) -> str:
    return f"cell{number}.{EXTENSIONS[language]}"


def free_filename(language: Language, last: int, taken: Callable[[str], bool]) -> tuple[str, int]:
    """Give the first free `cellN` filename after number `last`, and its number."""
    number = last + 1
    while taken(numbered_filename(language, number)):
        number += 1
    return numbered_filename(language, number), number
