"""The hosts that guest code may call, the secrets that go with its requests, and their limits."""

from pydantic import ByteSize, Field, field_validator

from runwright.settings.group import GIB, KIB, CommaList, SettingsGroup
from runwright.settings.hosts import HostPattern, SecretGrant


class NetworkSettings(SettingsGroup):
    allow_host: CommaList = Field(
        [], description="Hosts that guest code may call, as HOST[:PORT] or *.example.com."
    )
    secret: CommaList = Field(
        [],
        description="Variables that guest code may send to a host but never sees, as "
        "NAME@HOST[:PORT]. Add ' for USER USER' to limit one.",
    )
    http_size_limit: ByteSize = Field(
        ByteSize(10 * GIB), ge=KIB, description="The body of a guest's request, or of its reply."
    )
    http_timeout: float = Field(
        300, gt=0, description="Seconds that either end of a guest's request may stay silent."
    )
    http_connections: int = Field(
        128, ge=1, description="One user's open connections to the sandbox's proxy."
    )

    @field_validator("allow_host")
    @classmethod
    def _spell_hosts(cls, entries: list[str]) -> list[str]:
        return list(dict.fromkeys(str(HostPattern.parse(entry)) for entry in entries))

    @field_validator("secret")
    @classmethod
    def _spell_secrets(cls, entries: list[str]) -> list[str]:
        return list(dict.fromkeys(str(SecretGrant.parse(entry)) for entry in entries))
