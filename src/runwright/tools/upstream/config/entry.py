"""One server's entry in the config file."""

import hashlib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    model_validator,
)

SYNONYMS = {
    "transport": "type",
    "serverurl": "url",
    "httpurl": "url",
    "baseurl": "url",
    "environment": "env",
}
TYPE_SYNONYMS = {
    "streamablehttp": "http",
    "local": "stdio",
    "remote": None,
    "openapi": None,
    "": None,
}
SECRET_ARGUMENT = re.compile(
    r"(?:key|token|secret|password|bearer|authorization)\S*?[=:\s]+(?:bearer\s+)?(\S+)|://(\S+)@",
    re.IGNORECASE,
)
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
FRAMING_HEADERS = ("host", "content-length", "transfer-encoding")
MIN_SECRET_LENGTH = 6
"""Shorter values aren't redacted, since hiding every `1` or `true` would garble a message."""


def plain_key(key: str) -> str:
    """Normalizes a key, so that `allowTools`, `allow_tools` and `allow-tools` are equal."""
    return re.sub(r"[-_\s]", "", key).lower()


def _text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _type(value: object) -> object:
    name = plain_key(value) if isinstance(value, str) else value
    return TYPE_SYNONYMS.get(name, name) if isinstance(name, str) else name


def _names(value: object) -> object:
    if isinstance(value, str):
        value = value.split(",")
    if not isinstance(value, list):
        return value
    return [name.strip() if isinstance(name, str) else name for name in value if name != ""]


def _set_values(value: object) -> object:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


Trimmed = Annotated[str, StringConstraints(strip_whitespace=True)]
Text = Annotated[str, BeforeValidator(_text)]
Names = Annotated[list[str], BeforeValidator(_names)]
TextMap = Annotated[dict[str, Text], BeforeValidator(_set_values)]


class _Keys(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        return cls.own_keys(given) if isinstance(given, dict) else given

    @classmethod
    def own_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Returns the keys that this model reads, renamed to its fields' names."""
        fields = {plain_key(name): name for name in cls.model_fields} | SYNONYMS
        # A synonym goes first, so that the key itself wins over it.
        keys = sorted(given, key=lambda key: plain_key(key) not in SYNONYMS)
        known = ((fields.get(plain_key(key)), given[key]) for key in keys)
        return {name: value for name, value in known if name and value is not None}


class OAuthOptions(_Keys):
    client_id: str | None = None
    client_secret: str | None = Field(None, repr=False)
    issuer: str | None = None
    scopes: Names | None = None
    callback_port: int | None = Field(None, ge=1, le=65535)
    skip_issuer_check: bool = False
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"


class Address(_Keys):
    """How to reach a server. Many of the fields may hold secrets."""

    type: Annotated[Literal["stdio", "http", "sse"] | None, BeforeValidator(_type)] = None
    command: Trimmed | None = None
    args: list[Text] = Field([], repr=False)
    env: TextMap = Field({}, repr=False)
    env_file: Path | None = None
    cwd: Path | None = None
    url: Trimmed | None = Field(None, repr=False)
    openapi: Trimmed | None = Field(None, repr=False)
    """The path or URL of an OpenAPI spec. `url` is then the API's base URL."""
    headers: TextMap = Field({}, repr=False)
    oauth: OAuthOptions = OAuthOptions()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind == "openapi":
            self._check_openapi()
        elif self.kind == "stdio" and not self.command:
            raise ValueError('it needs a "command", or else a "url"')
        elif self.kind != "stdio" and not is_web_address(self.url or ""):
            raise ValueError('it needs a valid "url" that starts with http:// or https://')
        if self.command and self.url and not self.type:
            raise ValueError('it has both a "command" and a "url", so it needs a "type"')
        for name, value in self.headers.items():
            if not (name + value).isascii() or not (name + value.strip()).isprintable():
                raise ValueError(f"the header {name!r} may hold only printable ASCII")
        return self

    def _check_openapi(self) -> None:
        if not self.openapi or ("://" in self.openapi and not is_web_address(self.openapi)):
            raise ValueError('its "openapi" must be the path of a spec, or its http(s) URL')
        if self.url is not None and not is_web_address(self.url):
            raise ValueError('its "baseUrl" must be a URL that starts with http:// or https://')
        if self.command or self.env or self.env_file or self.oauth != OAuthOptions():
            raise ValueError(
                'an "openapi" entry takes no "command", "env", "envFile" or "oauth". '
                'Give it keys in "headers"'
            )
        for name in map(str.strip, self.headers):
            if name.lower() in FRAMING_HEADERS:
                raise ValueError(f"runwright sets the header {name} itself. Remove it")
            if not HEADER_NAME.fullmatch(name):  # It isn't shown, since it may hold the key.
                raise ValueError('a header has a name that HTTP forbids. Write "Name": "value"')

    @property
    def kind(self) -> str:
        if self.openapi is not None:
            return "openapi"
        return self.type or ("http" if self.url else "stdio")

    @property
    def has_own_credentials(self) -> bool:
        """Whether the entry has credentials. If not, OAuth supplies `Authorization`."""
        in_url = "@" in urlsplit(self.url or "").netloc
        return in_url or "authorization" in map(str.lower, self.headers)


class EntryPolicy(_Keys):
    disabled: bool = False
    enabled: bool = True
    users: Names | None = None
    allow_tools: Names | None = None
    deny_tools: Names = []
    read_only_tools: Names = []
    confirm_tools: Names = []
    roots: Names | None = None


class ServerEntry(BaseModel):
    """A server in the config file. An unusable entry has a `problem` and no address."""

    model_config = ConfigDict(frozen=True)

    name: str
    access: EntryPolicy = EntryPolicy()
    address: Address | None = None
    roots: list[Path] = []
    """The folders that the server is told to work in."""
    problem: str | None = None
    substituted: dict[str, str] = Field({}, repr=False)
    """The variables that the entry uses, with their values, which may be secrets."""

    def admits(self, user: str | None) -> bool:
        return self.access.users is None or user in [name.lower() for name in self.access.users]

    def fingerprint(self, user: str) -> str:
        """Returns a hash of everything that could change which tools the server lists."""
        address = self.address
        words = [address.command or "", *address.args] if address else []
        # What a relative path names depends on where this process runs.
        paths = [os.path.abspath(word) for word in words if os.path.exists(word)]
        text = ascii([user, self.name, address and address.model_dump(), paths, *self.roots])
        return hashlib.sha256(text.encode()).hexdigest()

    def redact(self, text: str) -> str:
        """Take this entry's secrets out of what a server or a library said."""
        for secret in sorted(self._secrets(), key=len, reverse=True):
            if len(secret) >= MIN_SECRET_LENGTH:
                text = text.replace(secret, "***")
        return text

    def _secrets(self) -> set[str]:
        if (address := self.address) is None:
            return set()
        values = [*address.env.values(), *address.headers.values(), *self.substituted.values()]
        values += [value.split()[-1] for value in address.headers.values() if value.strip()]
        values += [a or b for a, b in SECRET_ARGUMENT.findall(" ".join(address.args))]
        url = urlsplit(address.url or "" if address.kind != "stdio" else "")
        values += [address.url or "", url.password or "", address.oauth.client_secret or ""]
        return {*values, *(value for _, value in parse_qsl(url.query))}
