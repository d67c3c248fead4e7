"""Where things are stored, and for whom."""

from typing import Annotated

import platformdirs
from pydantic import AfterValidator, AliasChoices, Field, PrivateAttr, SecretStr

from runwright.errors import InvalidInput
from runwright.settings.group import SettingsGroup, UserPath

MAX_USER_LENGTH = 200


def normalize_user(user: str) -> str:
    """Returns a user id in the form in which it is stored and compared."""
    name = user.strip().lower() if isinstance(user, str) else ""
    if not name or len(name) > MAX_USER_LENGTH or not name.isprintable():
        raise InvalidInput(f"A user id must be 1 to {MAX_USER_LENGTH} printable characters")
    return name


class CoreSettings(SettingsGroup):
    home: UserPath = Field(
        default_factory=lambda: platformdirs.user_data_path("runwright"),
        validation_alias=AliasChoices("RUNWRIGHT_HOME", "SMART_SPAWN_MCP_HOME"),
        description="Folder for the database, notebooks' files and artifacts.",
    )
    cache_dir: UserPath = Field(
        default_factory=lambda: platformdirs.user_cache_path("runwright"),
        description="Folder for downloads that can be fetched again.",
    )
    database_url: SecretStr | None = Field(
        None, description="A postgresql:// URL. Unset: SQLite in the home."
    )
    user: Annotated[str, AfterValidator(normalize_user)] = Field(
        "dev-local",
        validation_alias=AliasChoices("RUNWRIGHT_USER", "TB_USER_ID"),
        description="Who owns what this process makes. Over HTTP the token decides.",
    )
    process_timeout: float = Field(
        15, gt=0, description="Seconds of silence after which a process elsewhere counts as dead."
    )

    _sources: dict[str, str] = PrivateAttr({})

    def source_of(self, field: str) -> str:
        """Says where a setting came from: `flag`, a variable, `settings.toml` or `default`."""
        return self._sources.get(field, "default")
