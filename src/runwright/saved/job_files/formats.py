"""Reads and formats the files of a folder of jobs. An error names the file, and the line in it."""

import contextlib
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import tomlkit
from pydantic import BaseModel, ValidationError

from runwright.errors import InvalidInput, LimitExceeded
from runwright.sandbox.packages.locks import PIN
from runwright.saved import code
from runwright.saved.job_files.records import (
    JobFile,
    JobFolder,
    LockFile,
    RulesFile,
    StateFile,
    ToolFiles,
)
from runwright.saved.records import PackageLock
from runwright.settings.file import PASTED
from runwright.settings.group import MIB
from runwright.settings.saved import SavedSettings
from runwright.unicode import decode, with_lf

TOOLS, RULES = "tools", "rules.toml"
JOB, LOCK, STATE = ".toml", ".lock.json", ".state.json"
CODE = (".py", ".src.md")
LARGEST_FILE, LARGEST_STATE_FILE = 16 * MIB, 256 * MIB
CONFLICT_MARK = re.compile(r"^<{7} ", re.MULTILINE)

Content = TypeVar("Content", bound=BaseModel)
Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value in a file."""


def is_job_folder(folder: Path) -> bool:
    return (folder / TOOLS).is_dir() or (folder / RULES).is_file()


def read_folder(settings: SavedSettings, folder: Path, *, with_state: bool) -> JobFolder:
    if not is_job_folder(folder):
        hint = f"Did you mean {folder.parent}?" if folder.name == TOOLS else ""
        raise InvalidInput(
            f"{folder} is no folder of jobs, since it has neither {TOOLS}/ nor {RULES}. "
            + (hint or "`runwright export DIR` writes one, and `tools save FILE` takes one file.")
        )
    found, others = list_files(folder)
    if len(found) > settings.max_saved_tools:
        raise LimitExceeded(
            f"{folder} has over {settings.max_saved_tools} tools (--max-saved-tools)."
        )
    others += sorted(folder.glob("*.py"))
    notes = [
        f"{each} was not read. A tool is {TOOLS}/NAME.py or {TOOLS}/NAME.src.md." for each in others
    ]
    if not with_state and (names := [name for name, files in found.items() if STATE in files]):
        notes.append(f"The state of {', '.join(names)} was not read. --state takes it along.")
    tools = [_read_tool(settings, name, files, with_state) for name, files in found.items()]
    has_rules = (folder / RULES).exists()
    return JobFolder(tools, read_file(folder / RULES, RulesFile).rules if has_rules else [], notes)


def list_files(folder: Path) -> tuple[dict[str, dict[str, Path]], list[Path]]:
    """Returns each tool's files by their endings, and the other files that aren't hidden."""
    found: dict[str, dict[str, Path]] = {}
    others = []
    for path in sorted((folder / TOOLS).glob("[!.]*")):
        name = path.name.partition(".")[0]
        if (ending := path.name.removeprefix(name).lower()) in (*CODE, JOB, LOCK, STATE):
            found.setdefault(name, {})[ending] = path
        elif name != "__pycache__":
            others.append(path)
    return found, others


def read_file(path: Path, shape: type[Content]) -> Content:
    text = _read_text(path)
    is_toml = path.suffix.lower() == JOB
    try:
        return shape.model_validate(tomllib.loads(text) if is_toml else json.loads(text))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
        if problem["type"] == "extra_forbidden":
            cause = "this key is unknown here. Correct it, or move it above or below its [section]"
        keys = ".".join(key[:80] for key in problem["loc"] if isinstance(key, str))
        raise InvalidInput(f"{place_in(path, *problem['loc'])}: {keys}: {cause}.") from None
    except RecursionError:
        raise InvalidInput(f"{path} is nested too deeply. Flatten its values.") from None
    except ValueError as error:
        hints = [name for mark, name in PASTED.items() if mark in text]
        hints += ["an unresolved merge conflict"] if CONFLICT_MARK.search(text) else []
        found = "".join(f" It has {each}." for each in hints)
        cause = str(error).replace("at end of document", f"at line {text.count(chr(10)) + 1}")
        raise InvalidInput(
            f"{path} is no {'TOML' if is_toml else 'JSON'}: {cause}.{found}"
        ) from None


def place_in(path: Path, *place: str | int) -> str:
    """Names a file, and the line that has a value or else the nearest key or section around it."""
    text, at = _read_text(path) if path.is_file() else "", None
    for key, following in zip(place, (*place[1:], None), strict=False):
        if isinstance(key, str):
            name = rf"[\"']?{re.escape(key)}[\"']?"
            pattern = re.compile(rf"(?:^|(?<=[{{,]))[ \t]*(\[+ *(\w+\.)*)?{name} *[=:\].]", re.M)
            found = list(pattern.finditer(text, at or 0))
            if isinstance(following, int):
                found = [each for each in found if each[0].strip().endswith("]")] or found[:1]
                found = [each for each in found if "[[" in each[0]][following:] or found
            at = found[0].start() if found else at
    return str(path) if at is None else f"{path}, line {text.count(chr(10), 0, at) + 1}"


@contextlib.contextmanager
def blaming(path: Path, *place: str | int) -> Iterator[None]:
    """Puts the file and line before the message of any bad input in the block."""
    try:
        yield
    except InvalidInput as error:
        raise type(error)(f"{place_in(path, *place)}: {error}") from None


def as_text(content: BaseModel, name: str) -> str:
    """Formats a file's content, with no defaults, and so that equal content gives equal text."""
    data = content.model_dump(mode="json", exclude_defaults=True)
    if not name.endswith(JOB):  # Code may rely on the order of a state's keys.
        return json.dumps(data, indent=2) + "\n"
    for entry in (*data.get("schedules", ()), *data.get("rules", ())):
        for key in entry.keys() & {"arguments", "fixed", "match"}:
            entry[key] = _as_table(entry[key])
    return tomlkit.dumps(data)


def _as_table(values: Any) -> Any:
    """Sorts the keys. Values that TOML can't hold become JSON text."""
    text = json.dumps(values, sort_keys=True)
    with contextlib.suppress(ValueError, TypeError):
        table = json.loads(text)
        if json.dumps(tomllib.loads(tomlkit.dumps(table)), sort_keys=True) == text:
            return table
    return text


def _read_tool(
    settings: SavedSettings, name: str, files: dict[str, Path], with_state: bool
) -> ToolFiles:
    sources = [files[ending] for ending in CODE if ending in files]
    if not sources:
        raise InvalidInput(
            f"{min(files.values())} belongs to no tool. Add {name}.py beside it, or remove it."
        )
    if sources[1:]:
        raise InvalidInput(f"Both {sources[0]} and {sources[1]} are the tool {name}. Remove one.")
    return ToolFiles(
        name,
        sources[0].name,
        code.tidied(code.read_source(sources[0], settings.source_limit)),
        read_file(files[JOB], JobFile) if JOB in files else JobFile(),
        _read_locks(files[LOCK]) if LOCK in files else [],
        read_file(files[STATE], StateFile) if with_state and STATE in files else None,
    )


def _read_locks(path: Path) -> list[PackageLock]:
    locks = read_file(path, LockFile).locks
    for lock in locks:
        # Only a package with a marker, such as for another platform, may have no version.
        has_versions = lock.versions or all(";" in each for each in lock.wanted)
        is_whole = lock.wanted and has_versions and all(map(PIN.fullmatch, lock.versions))
        if lock.installer == "npm":
            is_whole = "dependencies" in str(lock.npm_lock.get("packages"))
        if not is_whole:
            raise InvalidInput(
                f"{place_in(path, 'versions')}: this is no lock of exact versions, such as "
                "six==1.17.0. Restore the file, or remove it to lock the packages anew."
            )
    return locks


def _read_text(path: Path) -> str:
    limit = LARGEST_STATE_FILE if path.name.endswith(STATE) else LARGEST_FILE
    try:
        if not path.is_file():
            raise InvalidInput(f"{path} is not a plain file. Replace or remove it.")
        if path.stat().st_size > limit:
            raise LimitExceeded(f"{path} is larger than {limit // MIB} MiB.")
        return with_lf(decode(path.read_bytes()))
    except OSError as error:
        raise InvalidInput(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InvalidInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
