"""Reads `settings.toml`, as people and their editors write it."""

import difflib
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from runwright.errors import InvalidInput
from runwright.unicode import decode, with_lf

FILE_NAME = "settings.toml"
MAX_BYTES = 1024 * 1024
PASTED = {"```": "a Markdown fence", "\xa0": "a no-break space", "\u201c": "curly quotes"}
EXAMPLE = 'Write a line for each setting, such as mount = ["/data"] or read_only = true.'


def read_settings_file(file: Path, names: Collection[str]) -> dict[str, Any]:
    """Returns the file's values by field name. As with a variable, empty text counts as unset."""
    values: dict[str, Any] = {}
    for key, value in _parse(file).items():
        name = _field_name(key)
        if isinstance(value, dict) and name != "model_prices":
            raise InvalidInput(f"{file} has no sections. Remove [{key[:80]}]. {EXAMPLE}")
        if name not in names:
            close = difflib.get_close_matches(name[:80], names, n=1)
            fix = f"Did you mean {close[0]}?" if close else "`runwright settings` lists them."
            raise InvalidInput(f"{file} has {key[:80]!r}, which is no setting. {fix}")
        if name == "home":
            raise InvalidInput(f"{file} is in the home, so it can't set it. Use RUNWRIGHT_HOME.")
        if name in values:
            raise InvalidInput(f"{file} sets {name} twice. Remove one.")
        values[name] = value
    return {name: value for name, value in values.items() if value != ""}


def edited_settings(data: bytes, changes: Mapping[str, Any]) -> tuple[bytes, list[str]]:
    """Returns the file with new values and its comments, and those of the fields that it had.

    None removes a setting.
    """
    import tomlkit

    document = tomlkit.parse(with_lf(decode(data)))
    keys = {_field_name(key): key for key in document}
    for name, value in changes.items():
        if value is None:
            document.pop(keys.get(name, name), None)
        else:
            document[keys.get(name, name)] = value
    return document.as_string().encode(), [name for name in changes if name in keys]


def _field_name(key: str) -> str:
    return key.strip().lstrip("-").lower().replace("-", "_").removeprefix("runwright_")


def _parse(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InvalidInput(f"{file} is over 1 MiB. Keep only settings in it.")
        text = decode(data)
        return tomllib.loads(with_lf(text))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        cause = f"can't be read: {error.strerror}. Fix or remove it."
    except UnicodeError:
        cause = "is not UTF-8 text. Save it as UTF-8."
    except RecursionError:
        cause = f"is nested too deeply. {EXAMPLE}"
    except tomllib.TOMLDecodeError as error:
        pasted = "".join(f"It has {name}. " for mark, name in PASTED.items() if mark in text)
        cause = f"is not valid TOML: {error}. {pasted}{EXAMPLE}"
    raise InvalidInput(f"{file} {cause}")
