"""Every setting, in one object. Each field is a flag and a variable.

The field `cell_timeout` is `--cell-timeout` and `RUNWRIGHT_CELL_TIMEOUT`. A field with a
`validation_alias` takes its variables from that instead.
"""

from typing import Any

from pydantic import AliasChoices, ValidationError
from pydantic_settings import SettingsError

from runwright.errors import InvalidInput
from runwright.settings.core import CoreSettings
from runwright.settings.evals import EvalSettings
from runwright.settings.models import ModelSettings
from runwright.settings.notebooks import NotebookSettings
from runwright.settings.planner import PlannerSettings
from runwright.settings.runs import RunSettings
from runwright.settings.sandbox import SandboxSettings
from runwright.settings.server import ServerSettings
from runwright.settings.tools import ToolSettings
from runwright.settings.web import WebSettings


class Settings(
    WebSettings,
    ServerSettings,
    EvalSettings,
    PlannerSettings,
    RunSettings,
    ModelSettings,
    ToolSettings,
    NotebookSettings,
    SandboxSettings,
    CoreSettings,
):
    """All groups together."""


def flag_name(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def variable_names(field: str) -> list[str]:
    """The variables that set a field, the preferred one first."""
    alias = Settings.model_fields[field].validation_alias
    if isinstance(alias, AliasChoices):
        return [str(choice) for choice in alias.choices]
    return [str(alias)] if alias else [f"RUNWRIGHT_{field.upper()}"]


def load_settings(**overrides: Any) -> Settings:
    """Read the environment. `overrides`, by field name, win over it."""
    try:
        return Settings(**overrides)
    except ValidationError as error:
        problems = [f"{_label(problem['loc'])}: {problem['msg']}" for problem in error.errors()]
        raise InvalidInput(f"Bad setting. {'; '.join(problems)}.") from None
    except SettingsError as error:
        raise InvalidInput(f"Bad setting: {error}. Write its value as JSON.") from None


def _label(location: tuple[int | str, ...]) -> str:
    name = str(location[0]) if location else "settings"
    for field in Settings.model_fields:
        variables = variable_names(field)
        if name == field or name.upper() in variables:
            return f"{' or '.join(variables)} (--{field.replace('_', '-')})"
    return name
