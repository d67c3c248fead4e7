"""Where things are stored, and for whom."""

import functools
from typing import Annotated, Any, Self

import platformdirs
from pydantic import AfterValidator, AliasChoices, Field, PrivateAttr, SecretStr, ValidationError

from runwright.errors import InvalidInput, describe_problems
from runwright.settings.group import SettingsGroup, UserPath
from runwright.settings.secrets import stored_secrets

MAX_USER_LENGTH = 200
FROM_SECRETS = "secrets"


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
    _without_secrets: Any = PrivateAttr(None)

    @classmethod
    def variables_of(cls, field: str) -> list[str]:
        """Returns the variables that set a field, the preferred one first."""
        alias = cls.model_fields[field].validation_alias
        if isinstance(alias, AliasChoices):
            return [str(choice) for choice in alias.choices]
        return [str(alias)] if alias else [f"RUNWRIGHT_{field.upper()}"]

    @classmethod
    @functools.cache
    def secret_fields(cls) -> dict[str, str]:
        """Maps each variable of a setting that holds a secret to that setting's field."""
        fields = (k for k, v in cls.model_fields.items() if "SecretStr" in repr(v.annotation))
        return {variable: field for field in fields for variable in cls.variables_of(field)}

    def source_of(self, field: str) -> str:
        """Says where a setting is from: `flag`, `secrets`, a variable, the file or `default`."""
        return self._sources.get(field, "default")

    def with_secrets(self) -> Self:
        """Returns these settings with the home's secrets as they are now. Only a flag beats one.

        Call it each time that you use a secret setting, so that a new value needs no restart.
        """
        base, stored = self._without_secrets or self, stored_secrets(self.home)
        if not stored and base is self:
            return self
        changed = self.model_copy()
        changed._without_secrets, changed._sources = base, dict(base._sources)
        for variable, field in self.secret_fields().items():
            if variable in stored and base.source_of(field) != "flag":
                vars(changed)[field] = self.parse_secret(variable, stored[variable])
                changed._sources[field] = FROM_SECRETS
            elif changed.source_of(field) != FROM_SECRETS:
                vars(changed)[field] = getattr(base, field)
        return changed

    def parse_secret(self, variable: str, value: str) -> Any:
        """Returns what a secret setting would be with this value. Raises if the value is unfit."""
        field, trial = self.secret_fields()[variable], self.model_copy()
        try:
            self.__pydantic_validator__.validate_assignment(trial, field, value)
        except ValidationError as error:
            cause = describe_problems(error, lambda _: variable)
            raise InvalidInput(f"Bad secret. {cause}.") from None
        return getattr(trial, field)
