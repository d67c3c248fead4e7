"""What every group of settings shares."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB


def _split_commas(value: object) -> object:
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple):
        return value
    return [item.strip() for part in parts for item in str(part).split(",") if item.strip()]


AnyCase = BeforeValidator(lambda name: name.strip().lower() if isinstance(name, str) else name)
"""Lets a setting's choices be written in any case."""
CommaList = Annotated[list[str], NoDecode, BeforeValidator(_split_commas)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class SettingsGroup(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="RUNWRIGHT_",
        env_ignore_empty=True,
        validate_by_name=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
        defer_build=True,
        frozen=True,
    )

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        """Leaves out the sources that have no files here, since each would visit every field."""
        return sources["init_settings"], sources["env_settings"]
