"""Gives uv the indexes that the operator has set up for pip, since uv reads none of pip's settings.

Without them, the names of private packages would be looked up on the public index.
"""

import configparser
import os
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

from runwright.errors import Unavailable
from runwright.sandbox.access import is_guest_writable
from runwright.sandbox.python import UserPython
from runwright.settings.sandbox import SandboxSettings
from runwright.unicode import decode

UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
}
EXTRA_INDEXES = ("UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL")
TRUE = ("1", "y", "yes", "t", "true", "on")
MACOS_FOLDER = "Library/Application Support"


def for_uv(
    settings: SandboxSettings, python: UserPython | None
) -> tuple[list[str], dict[str, str]]:
    """Returns pip's settings as uv's options and variables. This function blocks."""
    found: dict[str, str] = {}
    sections = [_read(settings, file) for file in _pip_files(python) if os.path.isfile(file)]
    for name in ("global", "install"):
        for each in sections:
            found |= each.get(name, {})
    in_uv_toml = _set_in_uv_toml()
    found = {key: value for key, value in found.items() if key not in in_uv_toml}
    # uv takes a package only from the first index that has it, which keeps private names private.
    # A local index often has one version of a public package, and must not hide the others.
    extra = found.get("extra-index-url", "").split()
    has_more = in_uv_toml & {"index", "index-strategy"} or any(map(os.environ.get, EXTRA_INDEXES))
    is_local = extra and not has_more and all(url.startswith(("file:", "/")) for url in extra)
    variables = {"UV_INDEX_STRATEGY": "unsafe-first-match"} if is_local else {}
    found |= {
        _option(name.removeprefix("PIP_")): value
        for name, value in os.environ.items()
        if name.startswith("PIP_") and value
    }
    words = {key: [*map(os.path.expanduser, found.get(key, "").split())] for key in UV_VARIABLES}
    # pip passes over a folder that is missing, where uv would fail.
    links = [link for link in words["find-links"] if ":" in link or os.path.exists(link)]
    values = {key: " ".join(each) for key, each in words.items()} | {"find-links": ",".join(links)}
    options = ["--no-index"] if found.get("no-index", "").lower() in TRUE else []
    return options, variables | {UV_VARIABLES[key]: value for key, value in values.items() if value}


def _pip_files(python: UserPython | None) -> list[Path]:
    """Lists the files that pip would read. Later ones override earlier ones."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    machine = [*(folder / "pip" for folder in _machine_folders()), Path("/", MACOS_FOLDER, "pip")]
    user = [Path.home() / ".pip", _user_folder() / "pip", Path.home() / MACOS_FOLDER / "pip"]
    environment = python.executable.parent.parent if python else Path(sys.prefix)
    folders = [*machine, Path("/etc"), *([] if os.path.exists(named) else user), environment]
    return [*(folder / "pip.conf" for folder in folders), Path(named).absolute()]


def _read(settings: SandboxSettings, file: Path) -> dict[str, dict[str, str]]:
    """Returns a file's options by section. Errors quote none of it, as it may hold a password."""
    if is_guest_writable(settings, file):
        raise Unavailable(
            f"Code can change {file}, so its indexes can't be trusted. Move its settings to a "
            "pip.conf outside runwright's home, --workdir and writable mounts."
        )
    parser = configparser.RawConfigParser()
    try:
        parser.read_string(decode(file.read_bytes(), "replace"))
    except (OSError, configparser.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a valid INI file"
        raise Unavailable(
            f"Can't read the indexes in {file}: {cause}. Fix it, or set PIP_CONFIG_FILE to "
            f"{os.devnull} to install without pip's files."
        ) from None
    return {
        name: {_option(key): value for key, value in parser.items(name) if value}
        for name in parser.sections()
    }


def _set_in_uv_toml() -> set[str]:
    """Names the settings in uv's own files, which a variable made from pip.conf would override."""
    folders = [_user_folder(), *_machine_folders(), Path("/etc")]
    files = [] if os.environ.get("UV_NO_CONFIG") else [each / "uv/uv.toml" for each in folders]
    keys: set[str] = set()
    for file in [Path(named)] if (named := os.environ.get("UV_CONFIG_FILE")) else files:
        with suppress(OSError, ValueError, TypeError):  # uv reports a broken file itself.
            table = tomllib.loads(file.read_text("utf-8"))
            keys |= {*table, *table.get("pip", {})}
            if any(dict(index).get("default") for index in table.get("index", [])):
                keys.add("index-url")
    return keys


def _option(name: str) -> str:
    return name.lower().replace("_", "-").removeprefix("--")


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _machine_folders() -> list[Path]:
    return [Path(each) for each in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
