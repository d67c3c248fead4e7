"""Fetches a provider's metadata and keys, keeps them fresh, and checks its signatures.

No request waits for the provider while its token's key is known. The last good copy is also kept
in the home, so that a restart during the provider's outage locks nobody out.
"""

import asyncio
import contextlib
import json
import logging
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import httpx2
import jwt
from mcp.shared.auth import OAuthMetadata
from pydantic import AnyHttpUrl, BaseModel, ValidationError

from runwright.clock import now, pause_until
from runwright.concurrency import TaskSet
from runwright.errors import describe_problems
from runwright.json_values import JsonObject
from runwright.settings.sign_in import DISCOVERY_PATH, is_private_url
from runwright.store.files import write_atomically
from runwright.web.oidc.records import ProviderDown, SignInRefused

KEYS_FILE = "oidc-keys.json"
RENEW_EVERY = timedelta(minutes=10)
SHORTEST_RENEWAL_GAP = timedelta(seconds=10)
TIMEOUT_SECONDS = 5
LARGEST_REPLY = 1024 * 1024
CLOCK_SKEW_SECONDS = 60
RSA = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
ALGORITHMS = (*RSA, "ES256", "ES384", "ES512", "EdDSA")
"""Only those with a public key. With a shared one, whoever can check a token can forge one."""
EXPIRED = "The token has expired."

logger = logging.getLogger(__name__)


class OpenIdMetadata(OAuthMetadata):
    jwks_uri: AnyHttpUrl
    userinfo_endpoint: AnyHttpUrl | None = None


class Published(BaseModel):
    """What a provider publishes about itself."""

    metadata: OpenIdMetadata
    keys: list[JsonObject]


class Issuer:
    def __init__(self, url: str, home: Path) -> None:
        self.url = url
        self._file = home / KEYS_FILE
        self._http = httpx2.AsyncClient(trust_env=url.startswith("https:"))
        self._tasks = TaskSet()
        self._renewal: asyncio.Task[None] | None = None
        self._renewed_at: datetime | None = None
        self._has_failed = False
        self._metadata: OpenIdMetadata | None = None
        self._keys: list[jwt.PyJWK] = []
        with contextlib.suppress(OSError, ValidationError):
            stored = Published.model_validate_json(self._file.read_bytes())
            if str(stored.metadata.issuer) == url:
                self._metadata, self._keys = stored.metadata, signing_keys(stored.keys)

    async def keep_fresh(self) -> None:
        """Renews the keys from time to time, so that one which was withdrawn stops working."""
        while True:
            await self._renew()
            due = now() + RENEW_EVERY
            while pause := pause_until(due, RENEW_EVERY.total_seconds()):
                await asyncio.sleep(pause)

    async def metadata(self) -> OpenIdMetadata:
        if self._metadata is None:
            await self._renew()
        if self._metadata is None:
            raise ProviderDown("The provider's metadata is not known yet.")
        return self._metadata

    async def verify(self, token: str, audiences: Sequence[str]) -> tuple[JsonObject, JsonObject]:
        """Returns the header and the claims of a current token that this issuer has signed."""
        try:
            try:
                decoded = self._decode(token, audiences)
            except jwt.InvalidSignatureError:
                await self._renew()  # The provider may have a new key.
                decoded = self._decode(token, audiences)
        except jwt.PyJWTError as error:
            if self._has_failed and isinstance(error, jwt.InvalidSignatureError):
                raise ProviderDown("The provider's present keys are not known.") from None
            raise SignInRefused(self._explain(error, audiences[0])) from None
        # The allowance for clocks that differ is for a new token, and doesn't lengthen its life.
        if int(decoded["payload"]["exp"]) <= now().timestamp():
            raise SignInRefused(EXPIRED)
        return decoded["header"], decoded["payload"]

    async def check(self) -> tuple[int, list[str]]:
        """Returns the number of the provider's keys, and what it lacks that MCP clients need."""
        published = await self._fetch()
        metadata, gaps = published.metadata, []
        if not (count := sum(bool(signing_keys([key])) for key in published.keys)):
            raise ProviderDown(f"{self.url} publishes no RSA, ECDSA or EdDSA key for signatures.")
        if "S256" not in (metadata.code_challenge_methods_supported or ()):
            gaps.append("The provider doesn't announce PKCE with S256, so MCP clients refuse it.")
        if not (metadata.registration_endpoint or metadata.client_id_metadata_document_supported):
            gaps.append(
                "The provider has neither client metadata documents nor dynamic registration. "
                "Turn one on, or register each MCP client there by hand."
            )
        return count, gaps

    async def request(self, method: str, url: AnyHttpUrl | str, **options: Any) -> JsonObject:
        """Returns the JSON object with which one of the provider's endpoints answers."""
        if not is_private_url(str(url)):
            raise ProviderDown(f"The provider's endpoint {url} lacks HTTPS.")
        body = bytearray()
        try:
            async with (
                asyncio.timeout(TIMEOUT_SECONDS),
                self._http.stream(method, str(url), **options) as response,
            ):
                async for chunk in response.aiter_bytes():
                    body += chunk
                    if len(body) > LARGEST_REPLY:
                        raise ProviderDown(f"{url} answered with more than 1 MiB.")
        except (TimeoutError, httpx2.TimeoutException):
            raise ProviderDown(f"{url} gave no answer in {TIMEOUT_SECONDS} s.") from None
        except httpx2.HTTPError as error:
            # Only an error from before the request is sure not to quote a header.
            cause = error if isinstance(error, httpx2.ConnectError) else type(error).__name__
            raise ProviderDown(f"{url} can't be reached: {cause}.") from None
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise ProviderDown(f"{url} answered with HTTP {response.status_code}, and no JSON.")
        if not response.is_success:
            code = str(reply.get("error", ""))[:40]
            raise ProviderDown(f"{url} answered with HTTP {response.status_code} {code!r}.")
        return reply

    async def aclose(self) -> None:
        await self._tasks.aclose()
        await self._http.aclose()

    def _decode(self, token: str, audiences: Sequence[str]) -> dict[str, Any]:
        header = jwt.get_unverified_header(token)
        if header.get("alg") not in ALGORITHMS:
            raise jwt.InvalidAlgorithmError
        for key in self._keys:
            if key.algorithm_name == header["alg"] and header.get("kid") in (None, key.key_id):
                with contextlib.suppress(jwt.InvalidSignatureError):
                    return jwt.decode_complete(
                        token,
                        key,
                        ALGORITHMS,
                        {"require": ["exp", "sub"], "enforce_minimum_key_length": True},
                        audience=audiences,
                        issuer=self.url,
                        leeway=CLOCK_SKEW_SECONDS,
                    )
        # Another issuer's token is no reason to ask for keys.
        jwt.decode(token, options={"verify_signature": False, "verify_iss": True}, issuer=self.url)
        raise jwt.InvalidSignatureError

    def _explain(self, error: jwt.PyJWTError, audience: str) -> str:
        """Words a refusal ourselves, since the library's messages may quote the token."""
        match error:
            case jwt.ExpiredSignatureError():
                return EXPIRED
            case jwt.ImmatureSignatureError():
                return "The token is not valid yet. Check this server's clock."
            case jwt.InvalidAudienceError() | jwt.MissingRequiredClaimError(claim="aud"):
                return f"The token's audience is not {audience}."
            case jwt.MissingRequiredClaimError():
                return f"The token lacks the claim {error.claim}."
            case jwt.InvalidIssuerError():
                return f"The token's issuer is not {self.url}."
            case jwt.InvalidAlgorithmError() | jwt.InvalidKeyError():
                return "The token's algorithm is not RSA with 2048 bits or more, ECDSA or EdDSA."
            case jwt.InvalidSignatureError():
                return "The token was not signed with a present key of the provider."
        return f"The token is no well-formed JWT. The provider must issue JWTs for {audience}."

    async def _renew(self) -> None:
        """Renews the keys unless that was tried a moment ago. Callers share one attempt."""
        is_due = self._renewed_at is None or abs(now() - self._renewed_at) >= SHORTEST_RENEWAL_GAP
        if self._renewal is None or (is_due and self._renewal.done()):
            self._renewed_at = now()
            self._renewal = self._tasks.start(self._replace_keys())
        await asyncio.wait([self._renewal])

    async def _replace_keys(self) -> None:
        try:
            published = await self._fetch()
        except ProviderDown as error:
            self._has_failed = True
            logger.warning("The sign-in provider's keys could not be renewed. %s", error)
            return
        self._has_failed = False
        self._metadata, self._keys = published.metadata, signing_keys(published.keys)
        try:
            write_atomically(self._file, published.model_dump_json().encode())
        except OSError as error:
            logger.warning("The sign-in provider's keys could not be stored: %s", error.strerror)

    async def _fetch(self) -> Published:
        """Asks the provider for its metadata and keys."""
        try:
            document = await self.request("GET", self.url.rstrip("/") + DISCOVERY_PATH)
            metadata = OpenIdMetadata.model_validate(document)
            if str(metadata.issuer) != self.url:
                raise ProviderDown(
                    f"The provider calls itself {metadata.issuer}. If that is right, give exactly "
                    "that as --oidc-issuer."
                )
            keys = (await self.request("GET", metadata.jwks_uri)).get("keys")
            return Published.model_validate({"metadata": metadata, "keys": keys})
        except ValidationError as error:
            raise ProviderDown(
                f"{self.url} is no OpenID Connect provider ({describe_problems(error)}). "
                "Check --oidc-issuer."
            ) from None


def signing_keys(published: Sequence[JsonObject]) -> list[jwt.PyJWK]:
    """Returns the keys that can check a signature, once for each algorithm that they may have."""
    keys = []
    for key in (key for key in published if key.get("use", "sig") == "sig"):
        # An RSA key that names no algorithm may serve any of RSA's.
        is_open = key.get("kty") == "RSA" and "alg" not in key
        for algorithm in RSA if is_open else [None]:
            with contextlib.suppress(jwt.PyJWTError, TypeError, ValueError):
                keys.append(jwt.PyJWK(key, algorithm))
    return [key for key in keys if key.algorithm_name in ALGORITHMS]
