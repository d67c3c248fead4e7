"""Every setting, in one object. Each field is a flag, a variable and a key of `settings.toml`.

The field `cell_timeout` is `--cell-timeout` and `RUNWRIGHT_CELL_TIMEOUT`. A field with a
`validation_alias` takes its variables from that instead.
"""

import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import SettingsError

from runwright.errors import InvalidInput, describe_problems
from runwright.settings.alerts import AlertSettings
from runwright.settings.approvals import ApprovalSettings, GateSettings
from runwright.settings.core import CoreSettings
from runwright.settings.evals import EvalSettings
from runwright.settings.file import FILE_NAME, read_settings_file
from runwright.settings.models import ModelSettings
from runwright.settings.network import NetworkSettings
from runwright.settings.notebooks import DocumentSettings, NotebookSettings
from runwright.settings.planner import PlannerSettings
from runwright.settings.runs import RunSettings
from runwright.settings.sandbox import SandboxSettings
from runwright.settings.saved import SavedSettings
from runwright.settings.secrets import stored_secrets
from runwright.settings.server import ServerSettings
from runwright.settings.sign_in import SignInSettings
from runwright.settings.tools import ToolSettings
from runwright.settings.web import WebSettings


class Settings(
    SignInSettings,
    ServerSettings,
    AlertSettings,
    EvalSettings,
    PlannerSettings,
    SavedSettings,
    RunSettings,
    ModelSettings,
    GateSettings,
    ApprovalSettings,
    ToolSettings,
    DocumentSettings,
    WebSettings,
    NotebookSettings,
    NetworkSettings,
    SandboxSettings,
    CoreSettings,
):
    """Every setting. A service takes only the group that it reads."""


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


variable_names = Settings.variables_of


def load_settings(**overrides: Any) -> Settings:
    """Reads the settings. `overrides` win, then the home's secrets, variables and its file."""
    settings = _validated(overrides)
    sources = {name: _variable_in_use(name) for name in settings.model_fields_set}
    sources |= dict.fromkeys(overrides, "flag")
    file = settings.home / FILE_NAME
    written = read_settings_file(file, Settings.model_fields)
    if stored := {name: value for name, value in written.items() if name not in sources}:
        settings = _validated(stored | overrides, file)
        _require_absolute_paths(settings, stored, file)
    _keep_secrets_hidden(settings)
    settings._sources = sources | dict.fromkeys(stored, FILE_NAME)
    return settings.with_secrets()


def _validated(values: dict[str, Any], file: Path | None = None) -> Settings:
    """Builds the settings, or explains a bad one. With `file`, the error blames that file."""

    def label(place: str) -> str:
        name = place.partition(".")[0]
        for field in Settings.model_fields:
            variables = variable_names(field)
            if name == field or name.upper() in variables:
                return field if file else f"{' or '.join(variables)} ({flag_name(field)})"
        return name

    try:
        return Settings(**values)
    except ValidationError as error:
        where = f" in {file}" if file else ""
        raise InvalidInput(f"Bad setting{where}. {describe_problems(error, label)}.") from None
    except SettingsError as error:
        raise InvalidInput(f"Bad setting: {error}. Write its value as JSON.") from None


def _keep_secrets_hidden(settings: Settings) -> None:
    if shown := {entry.partition("@")[0] for entry in settings.secret} & set(settings.pass_env):
        raise InvalidInput(
            f"Bad setting. --secret hides {min(shown)} from guest code, and --pass-env shows it. "
            "Remove it from one of them."
        )
    if shown := stored_secrets(settings.home).keys() & set(settings.pass_env):
        raise InvalidInput(
            f"Bad setting. {min(shown)} is one of the home's secrets, which guest code never sees. "
            f"Remove it from --pass-env, and let code use it with --secret {min(shown)}@HOST."
        )


def _variable_in_use(field: str) -> str:
    present = {name.upper() for name, value in os.environ.items() if value}
    return next(
        (name for name in variable_names(field) if name in present), f"RUNWRIGHT_{field.upper()}"
    )


def _require_absolute_paths(settings: Settings, stored: dict[str, Any], file: Path) -> None:
    """Refuses relative paths in the file, whose meaning would vary with the working folder."""
    for name, written in stored.items():
        value = getattr(settings, name)
        paths = value if name == "mount" else [written] if isinstance(value, Path) else []
        if relative := [path for path in paths if not path.startswith(("/", "~"))]:
            raise InvalidInput(
                f"Bad setting in {file}. {name}: {relative[0]!r} must start with / or ~."
            )
