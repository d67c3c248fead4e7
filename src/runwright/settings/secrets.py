"""Reads the home's secrets: keys that every process has, and that need no restart to change.

They never enter `os.environ`, so no child process or guest inherits one.
"""

import functools
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from runwright.errors import InvalidInput

SECRETS_FILE = "secrets.json"
_NONE: Mapping[str, str] = {}
_last_good: dict[Path, Mapping[str, str]] = {}


def lookup(home: Path, name: str) -> str | None:
    """Returns a variable's present value: the home's secret, or else this process's variable."""
    return stored_secrets(home).get(name) or os.environ.get(name)


def stored_secrets(home: Path) -> Mapping[str, str]:
    """Returns the home's secrets, as the same object until one changes. It takes microseconds.

    If the file goes bad while a process runs, that process keeps the values that it had.
    """
    try:
        _last_good[home] = read_secrets(home)
    except InvalidInput as error:
        if home not in _last_good:
            raise
        _warn_once(str(error))
    return _last_good[home]


def read_secrets(home: Path) -> Mapping[str, str]:
    """Returns the secrets in the file, or raises if that is bad."""
    path = f"{home}/{SECRETS_FILE}"
    try:
        with open(path, "rb", buffering=0) as file:
            return _parsed(file.read())
    except (FileNotFoundError, NotADirectoryError):
        return _NONE
    except OSError as error:
        raise InvalidInput(f"{path} can't be read: {error.strerror}. Fix or remove it.") from None
    except (ValueError, RecursionError) as error:
        place = f" (line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidInput(
            f"{path} is not a JSON object of texts{place}. Fix it, or remove it and store each "
            "secret again with `runwright secrets set NAME`."
        ) from None


@functools.cache
def _warn_once(problem: str) -> None:
    logging.getLogger(__name__).warning("This process keeps its old secrets. %s", problem)


@functools.lru_cache(8)
def _parsed(data: bytes) -> Mapping[str, str]:
    values = json.loads(data)
    if not isinstance(values, dict) or not all(isinstance(each, str) for each in values.values()):
        raise ValueError
    return values
