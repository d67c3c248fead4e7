"""The OpenID Connect provider that signs users in on a shared server, and who may get in."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from runwright.settings.core import CoreSettings
from runwright.settings.group import CommaList
from runwright.settings.hosts import as_address
from runwright.unicode import to_utf8

ANYONE = "anyone"
DISCOVERY_PATH = "/.well-known/openid-configuration"
ADDRESS = re.compile(r"(\*|[^@\s:*<>;]*)@([^@\s*<>;]+)")
SCOPE = re.compile(r"[!#-\[\]-~]+")


def is_private_url(text: str) -> bool:
    """Says whether nobody can listen in on a URL: it has HTTPS, or stays on this machine."""
    url = urlsplit(text)
    address = as_address(url.hostname or "")
    is_loopback = address.is_loopback if address else url.hostname == "localhost"
    return bool(url.hostname) and (url.scheme == "https" or (url.scheme == "http" and is_loopback))


def lower_ascii(text: str) -> str:
    """Lowers only A to Z. `str.lower` would turn the Kelvin sign into another domain's `k`."""
    return to_utf8(text).lower().decode()


def _issuer(text: str) -> str:
    text = text.strip().removesuffix(DISCOVERY_PATH)
    if not is_private_url(text) or set("?#@ ") & set(text):
        raise ValueError("Give an address such as https://id.example.com. HTTP is for loopback")
    return text


def _allow_rule(text: str) -> str:
    """Returns an entry of `--oidc-allow` in the form in which it is compared."""
    kind, _, value = text.replace("%2C", ",").partition(":")
    if kind.lower() in ("sub", "group") and value.strip():
        return f"{kind.lower()}:{value.strip()}"
    if parts := ADDRESS.fullmatch(text):
        return lower_ascii(f"@{parts[2]}" if parts[1] == "*" else text)
    if text.lower() == ANYONE:
        return ANYONE
    raise ValueError(
        f"{text[:60]!r} is none of ada@example.com, @example.com, group:NAME, sub:SUBJECT and "
        "anyone. Separate entries with commas, and write a comma inside one as %2C"
    )


def _allow_rules(entries: list[str]) -> list[str]:
    return [_allow_rule(entry) for entry in entries]


def _scopes(entries: list[str]) -> list[str]:
    scopes = " ".join(["openid", *entries]).split()
    if not all(map(SCOPE.fullmatch, scopes)):
        raise ValueError("A scope is ASCII text without quotes or backslashes")
    return list(dict.fromkeys(scopes))


class SignInSettings(CoreSettings):
    oidc_issuer: Annotated[str, AfterValidator(_issuer)] | None = Field(
        None, description="The OpenID Connect provider that signs users in on `serve --http`."
    )
    oidc_allow: Annotated[CommaList, AfterValidator(_allow_rules)] = Field(
        [], description="Who gets in: ADDRESS, @DOMAIN, group:NAME, sub:SUBJECT or anyone."
    )
    oidc_client_id: Annotated[str, AfterValidator(str.strip)] | None = Field(
        None, description="The web page's client at that provider."
    )
    oidc_client_secret: SecretStr | None = Field(None, description="Its secret, if it has one.")
    oidc_scopes: Annotated[CommaList, AfterValidator(_scopes)] = Field(
        ["openid", "email", "profile"], description="What agents and the page ask the provider for."
    )
    oidc_session_hours: float = Field(
        12, gt=0, le=9600, description="How long a sign-in with the provider lasts on the page."
    )
