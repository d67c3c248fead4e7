"""The authorities that runwright's HTTP clients trust."""

import os
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import ssl


def verifying_context(*, trust_env: bool = True) -> "ssl.SSLContext":
    """Returns a context for all clients to share, since loading the authorities is slow."""
    return _load(trust_env, os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@cache
def _load(trust_env: bool, *_variables: str | None) -> "ssl.SSLContext":
    import httpx2

    return httpx2.create_ssl_context(trust_env=trust_env)
