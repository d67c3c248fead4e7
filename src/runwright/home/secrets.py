"""Stores, lists and deletes the home's secrets. Nothing here returns a value. It blocks."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from runwright.errors import InvalidInput, LimitExceeded, NotFound
from runwright.settings import Settings, flag_name, variable_names
from runwright.settings.secrets import SECRETS_FILE, read_secrets, stored_secrets
from runwright.store.files import create_home, write_atomically
from runwright.unicode import decode

MAX_VALUE_BYTES = 64 * 1024
NAME = re.compile(r"[A-Za-z_][\w.-]{0,199}", re.ASCII)


class StoredSecret(BaseModel, frozen=True):
    name: str
    used_by: str | None
    """The flag or file that reads it, if this process knows of one."""
    hides_variable: bool
    """Whether this process has a variable of that name with another value, which goes unused."""


def set_secret(settings: Settings, name: str, value: str) -> StoredSecret:
    """Stores a value without the white space around it. Every process uses it from now on."""
    name, value = checked_name(settings, name), value.strip()
    if not value:
        raise InvalidInput(f"The value is empty. Pipe it in: runwright secrets set {name} < FILE")
    if len(value.encode(errors="replace")) > MAX_VALUE_BYTES:
        raise LimitExceeded(f"A secret is at most {MAX_VALUE_BYTES:,} bytes. Give only the key.")
    if odd := next((c for c in value if not c.isprintable() and c not in "\n\t"), None):
        raise InvalidInput(
            f"The value has the invisible character U+{ord(odd):04X}. Copy it again as plain text."
        )
    if name in settings.secret_fields():
        settings.parse_secret(name, value)
    if "\n" in value and any(name == grant.partition("@")[0] for grant in settings.secret):
        raise InvalidInput(f"--secret puts {name} in a header, so it must be one line.")
    with changing_secrets(create_home(settings)) as values:
        values[name] = value
    return next(each for each in list_secrets(settings) if each.name == name)


def delete_secret(settings: Settings, name: str) -> None:
    with changing_secrets(create_home(settings)) as values:
        if values.pop(_spelled(name), None) is None:
            raise NotFound("There is no such secret. `runwright secrets list` shows their names.")


def list_secrets(settings: Settings) -> list[StoredSecret]:
    readers = variables_read(settings)
    return [
        StoredSecret(
            name=name,
            used_by=readers.get(name),
            hides_variable=os.environ.get(name, "").strip() not in ("", value),
        )
        for name, value in sorted(stored_secrets(settings.home).items())
    ]


def variables_read(settings: Settings) -> dict[str, str]:
    """Maps each variable that a secret can stand in for to the flag or file that reads it."""
    from runwright.tools.upstream.config.file import VARIABLE

    config, text = settings.mcp_config or settings.home / "mcp.json", ""
    with contextlib.suppress(OSError):
        text = decode(config.read_bytes(), "replace")
    return {
        **{name: config.name for scope, name, _ in VARIABLE.findall(text) if scope != "input"},
        **{grant.partition("@")[0]: "--secret" for grant in settings.secret},
        **{name: flag_name(field) for name, field in settings.secret_fields().items()},
    }


def checked_name(settings: Settings, name: str) -> str:
    """Returns the name as it is stored. An error doesn't repeat it, since it may be the key."""
    if not NAME.fullmatch(name := _spelled(name)):
        raise InvalidInput(
            "A secret's name is a variable's, such as GITHUB_TOKEN. Its value is not an argument: "
            "type it or pipe it in."
        )
    if name in settings.pass_env:
        raise InvalidInput(
            f"--pass-env shows {name} to guest code, which never sees a secret. Remove it from "
            f"--pass-env, and let code use it with --secret {name}@HOST."
        )
    if (field := _field_of(name)) and name not in settings.secret_fields():
        raise InvalidInput(f"{name} is a setting, and no secret. Set {field} in settings.toml.")
    return name


@contextlib.contextmanager
def changing_secrets(home: Path) -> Iterator[dict[str, str]]:
    """Gives the secrets to change, and stores them at the end of the block, at mode 0600."""
    with FileLock(home / "secrets.lock"):
        yield (values := dict(read_secrets(home)))
        write_atomically(home / SECRETS_FILE, json.dumps(values, indent=2).encode(), sync=True)


def _spelled(name: str) -> str:
    """Returns a name as it is stored. That of a setting's variable is put in upper case."""
    name = name.strip()
    return name.upper() if _field_of(name.upper()) else name


def _field_of(variable: str) -> str | None:
    return next((each for each in Settings.model_fields if variable in variable_names(each)), None)
