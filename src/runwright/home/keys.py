"""Takes the keys out of `settings.toml` and `mcp.json`, for a backup that holds no secrets."""

import json
import os
import re
from collections.abc import Collection
from typing import Any

from runwright.gate.redaction import CREDENTIAL_IN_TEXT, KNOWN_KEY
from runwright.settings import variable_names
from runwright.settings.file import edited_settings
from runwright.unicode import decode

KEY_NAME = re.compile(
    r"token(?!s)|secret|passw|passphrase|authorization|cookie|credential|webhook|keys?(?![a-z])"
    r"|(?<![a-z])(?:auth|pat|pass|pwd|dsn)(?![a-z])",
    re.IGNORECASE,
)
_ABOUT_A_KEY = re.compile(r"(?:mode|type|method|file|path|dir|name)$", re.IGNORECASE)
_FLAG_AND_VALUE = re.compile(r"(--?[\w-]+)[= ](.+)")


def to_give_again(variable: str, place: str) -> str:
    return f"{place}: runwright secrets set {variable}"


def settings_without(data: bytes, fields: Collection[str]) -> tuple[bytes, list[str]]:
    """Returns the file without those settings, and a line for each that it had."""
    text, had = edited_settings(data, dict.fromkeys(fields))
    for field in fields:  # An old key is often kept in a comment.
        comment = rf"(?im)^[ \t]*#.*{field.replace('_', '.')}\W*=.*\n?"
        text = re.sub(comment.encode(), b"", text)
    return text, [to_give_again(variable_names(f)[0], f"{f} in settings.toml") for f in had]


def config_without_keys(data: bytes) -> tuple[bytes, list[str]]:
    """Returns `mcp.json` with a variable in the place of each key that is written out in it.

    A key is known by the name beside it or by its form. Comments are dropped, since they may hold
    old keys. Raises `ValueError` if the file is bad.
    """
    import json5

    places: dict[str, str] = {}

    def without(value: Any, path: tuple[str, ...], name: str) -> Any:
        if isinstance(value, dict):
            return {key: without(each, (*path, key), key) for key, each in value.items()}
        if isinstance(value, list):  # In `args`, a flag names the word after it.
            flags = ["", *(w if re.fullmatch(r"--?[\w-]+", str(w)) else "" for w in value)]
            return [without(each, (*path, str(at)), flags[at]) for at, each in enumerate(value)]
        if not (isinstance(value, str) and _is_key(name, value)):
            return value
        words = [each for each in path if each.lower() not in ("mcpservers", "servers", "env")]
        variable = re.sub(r"\W", "_", "_".join(words), flags=re.ASCII).upper()
        variable = f"_{variable}" if variable[0].isdigit() else variable
        while variable in places:
            variable += "_"
        places[variable] = f"{'.'.join(path)} in mcp.json"
        return f"${{{variable}}}"

    try:
        config = json.loads(text := decode(data).strip() or "{}")
    except json.JSONDecodeError:
        config = json5.loads(text)
    return json.dumps(without(config, (), ""), indent=2).encode(), [
        to_give_again(*each) for each in places.items()
    ]


def _is_key(name: str, value: str) -> bool:
    found = (match[0] for match in CREDENTIAL_IN_TEXT.finditer(value))
    if KNOWN_KEY.search(value) or any("${" not in each for each in found):
        return True
    if flag := _FLAG_AND_VALUE.fullmatch(value):
        name, value = flag.groups()
    is_plain = value.lower() in ("", "true", "false") or value.startswith("--") or "${" in value
    is_path = value.startswith(("/", "~")) and os.path.exists(os.path.expanduser(value))
    return bool(KEY_NAME.search(name)) and not (is_plain or is_path or _ABOUT_A_KEY.search(name))
