"""Where a person is told that they are needed. Each address is a secret."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import NoDecode

from runwright.settings.core import CoreSettings

SCHEME = r"[A-Za-z][A-Za-z0-9+]*://"
NTFY_TOPIC = r"[-\w]{1,56}"
"""ntfy allows 64 characters, and the topic for answers adds eight."""


def _split_urls(value: object) -> object:
    """Splits only where another URL begins, since a URL may have commas of its own."""
    parts = [value] if isinstance(value, str) else value
    if not isinstance(parts, list | tuple):
        return value
    texts = (each.get_secret_value() if isinstance(each, SecretStr) else each for each in parts)
    found = (url for text in texts for url in re.split(rf"[,\s]+(?={SCHEME})", str(text)))
    urls = list(dict.fromkeys(filter(None, (url.strip().strip(",") for url in found))))
    if not all(re.match(SCHEME, url) for url in urls):
        raise ValueError("give Apprise URLs, such as ntfys://HOST/TOPIC")
    return urls


class AlertSettings(CoreSettings):
    notify: Annotated[list[SecretStr], NoDecode, BeforeValidator(_split_urls)] = Field(
        [], description="Apprise URLs that are told of incidents. They get no arguments or results."
    )
    approve_via: SecretStr | None = Field(
        None, description="An ntfy topic that is sent a waiting call's arguments, with buttons."
    )
    heartbeat_url: SecretStr | None = Field(
        None, description="Gets a GET each minute while all is well, for an outside monitor."
    )
    webhook_url: SecretStr | None = Field(
        None, description="Gets a POST when something needs a person. It is sent no arguments."
    )

    @field_validator("approve_via", "heartbeat_url", "webhook_url")
    @classmethod
    def _is_web_address(cls, url: SecretStr | None) -> SecretStr | None:
        text = url.get_secret_value().strip() if url else ""
        if text and not text.startswith(("http://", "https://")):
            raise ValueError("it must start with http:// or https://")
        return SecretStr(text) if text else None

    @field_validator("approve_via")
    @classmethod
    def _is_topic(cls, url: SecretStr | None) -> SecretStr | None:
        if url is None:
            return None
        parts = urlsplit(url.get_secret_value())
        if parts.query or not re.fullmatch(f"/{NTFY_TOPIC}/?", parts.path, re.ASCII):
            raise ValueError(
                "write it as https://HOST/TOPIC, where the topic has at most 56 letters, digits, "
                "- and _"
            )
        if (login := parts.password or parts.username) and not login.startswith("tk_"):
            raise ValueError("it takes an access token and no password: https://tk_…@HOST/TOPIC")
        return url

    @property
    def has_channels(self) -> bool:
        return bool(self.notify or self.approve_via or self.webhook_url)
