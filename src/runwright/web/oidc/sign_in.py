"""Checks agents' access tokens, and signs a browser in by the authorization code flow."""

import functools
import logging
import secrets
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2
from mcp.client.auth import OAuthFlowError, PKCEParameters
from mcp.client.auth.utils import validate_authorization_response_iss
from mcp.server.auth.routes import build_resource_metadata_url, create_protected_resource_routes
from pydantic import AnyHttpUrl
from starlette.routing import Route

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject
from runwright.settings.sign_in import SignInSettings, is_private_url
from runwright.web.oidc.issuer import Issuer, OpenIdMetadata
from runwright.web.oidc.records import (
    Identity,
    NotAllowed,
    PendingSignIn,
    ProviderDown,
    SignInRefused,
)

logger = logging.getLogger(__name__)


class SignIn:
    """Sign-in with the provider that `--oidc-issuer` names."""

    def __init__(self, settings: SignInSettings, public_url: str | None) -> None:
        assert settings.oidc_issuer
        if not public_url or not is_private_url(public_url) or urlsplit(public_url).path:
            raise InvalidInput(
                "--oidc-issuer needs --public-url: the address that users type, with HTTPS and no "
                "path, such as https://work.example.com. HTTP is for loopback. Also say who may "
                "get in with --oidc-allow, and name the page's client with --oidc-client-id."
            )
        self.site = str(AnyHttpUrl(public_url)).rstrip("/")
        self.resource = f"{self.site}/mcp"
        self.redirect_uri = f"{self.site}/signin/callback"
        self.issuer = Issuer(settings.oidc_issuer, settings.home)
        self._settings = settings
        self._log_once = functools.lru_cache(1024)(logger.info)

    def warnings(self) -> list[str]:
        """Names what is missing from the settings."""
        found = []
        if not self._settings.oidc_allow:
            found.append(
                "Nobody can sign in with the provider. Say who may with --oidc-allow, as in "
                "ada@example.com, @example.com, group:NAME or sub:SUBJECT."
            )
        if not self._settings.oidc_client_id:
            found.append(
                "The provider's users can't open the page, where they approve calls. Register a "
                f"client that redirects to {self.redirect_uri}, and give it as --oidc-client-id."
            )
        return found

    def metadata_routes(self) -> list[Route]:
        """Returns the route of the protected resource metadata (RFC 9728)."""
        issuer: Any = self.issuer.url  # As a parsed URL, it would gain a slash.
        resource, scopes = AnyHttpUrl(self.resource), self._settings.oidc_scopes
        return create_protected_resource_routes(resource, [issuer], scopes, "runwright")

    def challenge(self, *, had_token: bool) -> dict[str, str]:
        """Returns the header of a 401, which tells an MCP client where to sign in."""
        metadata = build_resource_metadata_url(AnyHttpUrl(self.resource))
        error = 'error="invalid_token", ' if had_token else ""
        fields = f'resource_metadata="{metadata}", scope="{" ".join(self._settings.oidc_scopes)}"'
        return {"WWW-Authenticate": f"Bearer {error}{fields}"}

    def allows(self, identity: Identity) -> bool:
        return identity.issuer == self.issuer.url and identity.is_allowed(self._settings.oidc_allow)

    async def verify_access_token(self, token: str) -> Identity:
        try:
            header, claims = await self.issuer.verify(token, [self.resource, f"{self.resource}/"])
            if not _is_access_token(header, claims):
                raise SignInRefused("The token is no access token. An ID token can't serve as one.")
            if "cnf" in claims:
                raise SignInRefused("The token is bound to a key, and only bearer tokens work.")
        except SignInRefused as error:
            # Hosts seldom show the reason, and the operator needs it to set the provider up.
            self._log_once(f"A token was refused. {error}")
            raise
        return self._admit(claims)

    async def start(self, target: str) -> tuple[str, PendingSignIn]:
        """Returns the provider's address for a browser, and what the browser must bring back."""
        metadata, pkce = await self.issuer.metadata(), PKCEParameters.generate()
        state, nonce = secrets.token_hex(16), secrets.token_hex(16)
        query = {
            "response_type": "code",
            "client_id": self._settings.oidc_client_id,
            "redirect_uri": self.redirect_uri,
            "scope": " ".join(self._settings.oidc_scopes),
            "state": state,
            "nonce": nonce,
            "code_challenge": pkce.code_challenge,
            "code_challenge_method": "S256",
        }
        url = httpx2.URL(str(metadata.authorization_endpoint)).copy_merge_params(query)
        pending = PendingSignIn(
            state=state, nonce=nonce, verifier=pkce.code_verifier, target=target
        )
        return str(url), pending

    async def finish(self, pending: PendingSignIn, answer: Mapping[str, str]) -> Identity:
        """Returns who has signed in, given the query with which the provider sent them back."""
        metadata, client = await self.issuer.metadata(), str(self._settings.oidc_client_id)
        try:
            validate_authorization_response_iss(answer.get("iss"), metadata)
        except OAuthFlowError:
            raise SignInRefused("The answer is not from this server's provider.") from None
        if "error" in answer or "code" not in answer:
            code = answer.get("error", "no code")[:40]
            raise SignInRefused(f"The provider did not sign you in ({code}).")
        tokens = await self._redeem(metadata, answer["code"], pending.verifier)
        _, claims = await self.issuer.verify(str(tokens.get("id_token")), [client])
        if claims.get("nonce") != pending.nonce or claims.get("azp", client) != client:
            raise SignInRefused("The provider's answer belongs to another sign-in.")
        return self._admit(await self._with_user_info(metadata, claims, tokens))

    async def _redeem(self, metadata: OpenIdMetadata, code: str, verifier: str) -> JsonObject:
        client, auth = str(self._settings.oidc_client_id), None
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "code_verifier": verifier,
            "redirect_uri": self.redirect_uri,
            "client_id": client,
        }
        if secret := self._settings.with_secrets().oidc_client_secret:
            methods = metadata.token_endpoint_auth_methods_supported
            if not methods or "client_secret_basic" in methods:
                auth = (quote(client, safe=""), quote(secret.get_secret_value(), safe=""))
            else:
                form["client_secret"] = secret.get_secret_value()
        return await self.issuer.request("POST", metadata.token_endpoint, data=form, auth=auth)

    async def _with_user_info(
        self, metadata: OpenIdMetadata, claims: JsonObject, tokens: JsonObject
    ) -> JsonObject:
        """Adds the name, address and groups, which an ID token need not hold."""
        if metadata.userinfo_endpoint is None:
            return claims
        bearer = {"Authorization": f"Bearer {tokens.get('access_token')}"}
        try:
            info = await self.issuer.request("GET", metadata.userinfo_endpoint, headers=bearer)
        except ProviderDown as error:
            logger.warning("A sign-in goes on with only the claims of its ID token. %s", error)
            return claims
        if info.get("sub") != claims["sub"]:
            raise SignInRefused("The provider's answer is about another user.")
        if info.get("email") not in (None, claims.get("email")):
            info.setdefault("email_verified", False)  # The token vouched for another address.
        return claims | info

    def _admit(self, claims: JsonObject) -> Identity:
        identity = Identity.from_claims(self.issuer.url, claims)
        if not self.allows(identity):
            self._log_once(f"--oidc-allow has no entry for {identity.describe()}.")
            raise NotAllowed(
                f"This account may not use this server. The provider gave {identity.describe()}. "
                "The operator can add one of these to --oidc-allow."
            )
        self._log_once(f"The user {identity.user} has {identity.describe()}.")
        return identity


def _is_access_token(header: JsonObject, claims: JsonObject) -> bool:
    """Tells an access token by its type (RFC 9068), or else by scopes, which an ID token lacks."""
    kind = str(header.get("typ", "jwt")).lower().removeprefix("application/")
    return kind == "at+jwt" or (kind == "jwt" and ("scope" in claims or "scp" in claims))
