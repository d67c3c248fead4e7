"""A real OpenID Connect provider on loopback, and a shared server that trusts it."""

import contextlib
import json
import os
import secrets
import tempfile
import time
from pathlib import Path

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa
from mcp.client.auth import PKCEParameters

from tests.support import npm
from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS, serve_http
from tests.support.services import Service

CLIENT_SECRET = "the page's: secret+%"
AGENT_REDIRECT = "http://127.0.0.1/callback"
ACCOUNTS = {
    "ada": {"sub": "ada", "name": "Ada <b>L", "email": "Ada@Example.com", "email_verified": True},
    "bob": {"sub": "ADA", "groups": ["cn=staff,o=work"]},
    "eve": {"sub": "eve", "email": "eve@example.com", "email_verified": False},
}
ALLOWED = "@example.com,group:cn=staff%2Co=work"


def new_key():
    key = rsa.generate_private_key(65537, 2048)
    return jwt.algorithms.RSAAlgorithm.to_jwk(key, as_dict=True) | {"kid": secrets.token_hex(4)}


class Provider(Service):
    """`site` is where its runwright listens. It publishes `keys`, and signs with the first."""

    def __init__(self, folder):
        self._port, self.site, self.keys = free_port(), f"http://127.0.0.1:{free_port()}", []
        self.resource = f"{self.site}/mcp"
        cwd = npm.install("oidc-provider")
        super().__init__(folder, self._port, [], "/.well-known/openid-configuration", cwd=cwd)

    def restart(self, *keys):
        self.stop()
        self.keys = keys or self.keys
        page = {"client_secret": CLIENT_SECRET, "redirect_uris": [f"{self.site}/signin/callback"]}
        agent = {"token_endpoint_auth_method": "none", "redirect_uris": [AGENT_REDIRECT]}
        given = {
            "port": self._port,
            "keys": [{k: v for k, v in key.items() if k != "key_ops"} for key in self.keys],
            "clients": [{"client_id": "page", **page}, {"client_id": "agent", **agent}],
            "accounts": ACCOUNTS,
        }
        script = Path(__file__).with_name("oidc_provider.mjs").read_text()
        node = os.environ.get("TEST_NODE_22", "node")
        self._command = [node, "--input-type=module", "-e", script, json.dumps(given)]
        self.start()

    def signal(self, number):
        self._process.send_signal(number)

    def key_requests(self):
        return httpx.get(f"{self.url}/key-requests", verify=False, timeout=PATIENCE_SECONDS).json()

    def settings(self):
        return {
            "public_url": self.site,
            "oidc_issuer": self.url,
            "oidc_allow": ALLOWED,
            "oidc_client_id": "page",
            "oidc_client_secret": CLIENT_SECRET,
        }

    def runwright(self, home, **settings):
        return serve_http(home, port=httpx.URL(self.site).port, **self.settings() | settings)

    def answer(self, url, account):
        """Signs in at an authorization URL. Gives the address to which the provider sends back."""
        with httpx.Client(timeout=PATIENCE_SECONDS, verify=False) as browser:
            response = browser.get(url)
            while (request := response.next_request).url.port == self._port:
                if request.url.path.startswith("/interaction/"):
                    response = browser.post(request.url, data={"account": account})
                else:
                    response = browser.send(request)
            return request.url

    def tokens(self, account, resource=None):
        """The provider's `access_token` and `id_token` for an agent."""
        pkce = PKCEParameters.generate()
        shared = {"client_id": "agent", "redirect_uri": AGENT_REDIRECT}
        shared["resource"] = resource or self.resource
        query = {"response_type": "code", "scope": "openid email", "code_challenge_method": "S256"}
        query |= shared | {"code_challenge": pkce.code_challenge}
        code = self.answer(httpx.URL(f"{self.url}/auth", params=query), account).params["code"]
        form = {"grant_type": "authorization_code", "code": code, **shared}
        form["code_verifier"] = pkce.code_verifier
        return httpx.post(
            f"{self.url}/token", data=form, verify=False, timeout=PATIENCE_SECONDS
        ).json()

    def signed(self, key=None, algorithm="RS256", typ="at+jwt", **changes):
        """A token of Ada's that the provider wouldn't issue. A claim that is None is left out."""
        key = key or self.keys[0]
        claims = {"iss": self.url, "aud": self.resource, "exp": time.time() + 86_400}
        claims = {k: v for k, v in (claims | ACCOUNTS["ada"] | changes).items() if v is not None}
        secret = {"none": None, "HS256": key["n"]}.get(algorithm, jwt.PyJWK(key).key)
        return jwt.encode(claims, secret, algorithm, {"typ": typ, "kid": key["kid"]})


@contextlib.contextmanager
def running_provider():
    with tempfile.TemporaryDirectory() as folder:
        provider = Provider(Path(folder))
        try:
            provider.restart(new_key())
            yield provider
        finally:
            provider.stop()
