"""Works out what the service is started with, and what this shell has that it would lack."""

import math
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runwright.cli.service.managers import ServiceSpec
from runwright.cli.service.record import LOG
from runwright.errors import InvalidInput, RunwrightError
from runwright.home.secrets import set_secret, variables_read
from runwright.rights import Mount
from runwright.settings import Settings, flag_name, load_settings, variable_names
from runwright.settings.file import FILE_NAME, edited_settings
from runwright.settings.secrets import stored_secrets
from runwright.store.files import create_home, write_atomically

CAPTURED = re.compile(
    r"PATH|LANG|LC_\w+|TZ|XDG_(CACHE|CONFIG|DATA)_HOME|SSL_CERT_(FILE|DIR)|NODE_EXTRA_CA_CERTS"
    r"|DO_NOT_TRACK|(?i:(https?|all|no)_proxy)"
)
"""The variables that go into the service's file, unless they hold a password."""
MAY_HOLD_KEYS = re.compile(r"OTEL_\w+|(UV|PIP)_\w*INDEX\w*|(?i:npm_config_registry)")
ALWAYS_THERE = ("HOME", "USER", "workspaceFolder", "userHome", "CLAUDE_PLUGIN_ROOT")


def service_spec(settings: Settings) -> ServiceSpec:
    variables = _captured() | {"RUNWRIGHT_HOME": str(settings.home)}
    if not (command := _stable_command())[0].isprintable() or not str(settings.home).isprintable():
        raise InvalidInput("A service's paths can't have a line break or the like. Move the home.")
    # The page's requests and then the runs each get `drain_timeout`.
    stop_seconds = math.ceil(2 * settings.drain_timeout) + 10
    return ServiceSpec([*command, "service", "run"], variables, settings.home / LOG, stop_seconds)


def store_flags(settings: Settings, flags: Mapping[str, Any]) -> list[str]:
    """Stores the flags in the home, so that all of its processes have them. Says what it did."""
    done, values = [], settings.model_dump(mode="json", include=set(flags) - {"home"})
    for variable, field in settings.secret_fields().items():
        values.pop(field, None)
        if given := flags.get(field):
            set_secret(settings, variable, given if isinstance(given, str) else ",".join(given))
            done.append(f"Stored {flag_name(field)} as the secret {variable}.")
    if "mount" in values:
        values["mount"] = [str(Mount.parse(each).resolved()) for each in settings.mount]
    if values:
        file = (create_home(settings) / FILE_NAME).resolve()
        before = file.read_bytes() if file.exists() else b""
        write_atomically(file, edited_settings(before, values)[0], sync=True)
        try:
            load_settings(home=settings.home)
        except RunwrightError:
            write_atomically(file, before, sync=True)
            raise
        done.append(f"Set {', '.join(values)} in {file}, for all of this home's processes.")
    return done


def keys_only_in_shell(settings: Settings) -> list[str]:
    """Names the variables of this shell that the service needs, and that a secret can give it."""
    there = {*stored_secrets(settings.home), *_captured(), *ALWAYS_THERE, *settings.pass_env}
    return [name for name in variables_read(settings) if name not in there and os.getenv(name)]


def other_warnings(settings: Settings, unit: Path) -> list[str]:
    """Describes the variables that the service won't get, and that no secret can give it."""
    warnings = []
    for field in Settings.model_fields.keys() - {"home", *settings.secret_fields().values()}:
        if (source := settings.source_of(field)) in variable_names(field):
            fix = f"Install it again with {flag_name(field)}"
            warnings.append(f"The service won't get this shell's {source}. {fix}.")
    fix = f"Add it in a drop-in for {unit.name}" if unit.suffix == ".service" else "Use launchctl"
    for name in os.environ.keys() - _captured().keys():
        if name in settings.pass_env or CAPTURED.fullmatch(name) or MAY_HOLD_KEYS.fullmatch(name):
            warnings.append(f"The service won't get this shell's {name}. {fix}, if it needs it.")
    return sorted(warnings)


def _captured() -> dict[str, str]:
    found = {
        name: value
        for name, value in os.environ.items()
        if CAPTURED.fullmatch(name) and value.isprintable()
        if not (name.lower().endswith("_proxy") and "@" in value)
    }
    # A relative folder would mean another one in the service.
    folders = filter(os.path.isabs, found.get("PATH", os.defpath).split(os.pathsep))
    return dict(sorted(found.items())) | {"PATH": os.pathsep.join(dict.fromkeys(folders))}


def _stable_command() -> list[str]:
    """Returns the command as it was found. Its link outlasts an upgrade, and its target may not."""
    if any((folder / "CACHEDIR.TAG").exists() for folder in Path(sys.prefix).parents):
        raise InvalidInput(
            "This runwright is in a cache, as under uvx, and may be deleted at any time. Install "
            "it first, for example with `uv tool install`."
        )
    started = Path(sys.argv[0])
    if started.name == "runwright" and (found := shutil.which(started)):
        return [os.path.abspath(found)]
    return [sys.executable, "-P", "-m", "runwright"]
