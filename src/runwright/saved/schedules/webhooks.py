"""Verifies a webhook's delivery in the way of its sender, on the bytes that were sent."""

import base64
import contextlib
import hashlib
import hmac
import json
import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from runwright.errors import InvalidInput, RunwrightError
from runwright.json_values import JsonObject, as_object

TOLERANCE_SECONDS = 300
SHORTEST_SECRET, LONGEST_SECRET = 16, 1000
CHOOSE_THEIR_SECRET = ("stripe", "slack")
CREDENTIAL_HEADER = re.compile(r"authorization|cookie|signature|token")
NO_MATCH = "Its signature doesn't match the secret."


class NotVerified(RunwrightError):
    """A delivery can't be shown to come from someone who has the secret."""


@dataclass(frozen=True)
class HookRequest:
    headers: Mapping[str, str]
    """The names are in lower case."""
    query: Mapping[str, str]
    body: bytes

    def header(self, *names: str) -> str:
        """Returns the first of these headers that is there. Raises if none is."""
        if value := next(filter(None, map(self.headers.get, names)), None):
            return value
        raise NotVerified(f"It has no header {names[0]}.")

    def field(self, name: str) -> str | None:
        """Returns a text at the top of the body, if that is a JSON object."""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(value := as_object(json.loads(self.body)).get(name), str):
                return value
        return None


@dataclass(frozen=True)
class Verified:
    """What verifying a delivery has found."""

    delivery: str | None
    """What is the same each time that the sender delivers this event."""
    handshake: JsonObject | None = None
    """The reply, if the sender only tests the address. That is no event."""
    body: bytes | None = None
    """What was signed, in place of the body. Of a form, Gitea signs only the JSON inside."""


def checked_kind(kind: str) -> str:
    if (name := kind.strip().lower()) not in VERIFIERS:
        raise InvalidInput(
            f"There is no webhook of the kind {kind[:40]!r}. Give one of {', '.join(VERIFIERS)}. "
            "Gitea's and Forgejo's are of the kind github."
        )
    return name


def checked_secret(kind: str, given: str | None) -> str:
    """Returns the secret that a person gave, or else a new one."""
    if given is None:
        key = secrets.token_bytes(32)
        return f"whsec_{base64.b64encode(key).decode()}" if kind == "standard" else key.hex()
    secret = given.strip()
    if not (SHORTEST_SECRET <= len(secret) <= LONGEST_SECRET and secret.isprintable()):
        raise InvalidInput(
            f"A webhook's secret is one line of {SHORTEST_SECRET} to {LONGEST_SECRET:,} characters."
        )
    if kind == "token" and not re.fullmatch(r"[!-~]+", secret):
        raise InvalidInput("A token goes into a header, so it is ASCII with no spaces.")
    is_base64 = re.fullmatch(r"(whsec_)?([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2,3}={0,2})?", secret)
    if kind == "standard" and not is_base64:
        raise InvalidInput("A standard webhook's secret is whsec_ and then base64. Copy it whole.")
    return secret


def as_event(request: HookRequest, verified: Verified, secret: str) -> JsonObject:
    """Returns what the job gets. It holds nothing with which another delivery could be made."""
    headers = {
        name: value
        for name, value in request.headers.items()
        if not (CREDENTIAL_HEADER.search(name) or secret in value)
    }
    query = {name: value for name, value in request.query.items() if secret not in name + value}
    body = (verified.body or request.body).replace(secret.encode(), b"[redacted]")
    return {"headers": headers, "query": query, "body": base64.b64encode(body).decode()}


def _github(request: HookRequest, secret: str) -> Verified:
    given = request.header("x-hub-signature-256", "x-gitea-signature").removeprefix("sha256=")
    body = request.body
    if "x-gitea-signature" in request.headers and body.startswith(b"payload="):
        body = unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
    signature = _check_signature(secret, body, [given])
    if request.headers.get("x-github-event") == "ping":
        return Verified(None, {"message": "The webhook works. A ping starts no run."})
    ids = map(request.headers.get, ("x-github-delivery", "x-gitea-delivery"))
    return Verified(next(filter(None, ids), signature), body=body)


def _stripe(request: HookRequest, secret: str) -> Verified:
    parts = [each.strip().partition("=") for each in request.header("stripe-signature").split(",")]
    sent_at = _recent(next((value for name, _, value in parts if name == "t"), ""))
    given = [value for name, _, value in parts if name == "v1"]
    signature = _check_signature(secret, f"{sent_at}.".encode() + request.body, given)
    return Verified(request.field("id") or signature)


def _slack(request: HookRequest, secret: str) -> Verified:
    given = request.header("x-slack-signature").removeprefix("v0=")
    sent_at = _recent(request.header("x-slack-request-timestamp"))
    signature = _check_signature(secret, f"v0:{sent_at}:".encode() + request.body, [given])
    if request.field("type") == "url_verification":
        return Verified(None, {"challenge": request.field("challenge")})
    return Verified(request.field("event_id") or signature)


def _standard(request: HookRequest, secret: str) -> Verified:
    import standardwebhooks

    names = ("id", "timestamp", "signature")
    headers = {f"webhook-{x}": request.header(f"webhook-{x}", f"svix-{x}") for x in names}
    _recent(headers["webhook-timestamp"])
    try:
        standardwebhooks.Webhook(secret).verify(request.body, headers, json_parse=False)
    except standardwebhooks.WebhookVerificationError:
        raise NotVerified(NO_MATCH) from None
    return Verified(headers["webhook-id"])


def _token(request: HookRequest, secret: str) -> Verified:
    scheme, _, token = request.header("authorization", "x-gitlab-token").rpartition(" ")
    given = token.encode("latin-1")
    if scheme.lower() == "basic":  # This serves senders that take nothing but a URL.
        with contextlib.suppress(ValueError):
            given = base64.b64decode(given).partition(b":")[2]
    if not hmac.compare_digest(given, secret.encode()):
        raise NotVerified("Its token is not the secret. Send `Authorization: Bearer SECRET`.")
    return Verified(request.headers.get("idempotency-key") or request.headers.get("webhook-id"))


def _check_signature(secret: str, signed: bytes, given: list[str]) -> str:
    """Returns the right signature, or raises if it is not among those given."""
    right = hmac.new(secret.encode(), signed, hashlib.sha256).hexdigest()
    if not any(hmac.compare_digest(right.encode(), each.encode()) for each in given):
        raise NotVerified(NO_MATCH)
    return right


def _recent(sent_at: str) -> str:
    if not re.fullmatch(r"[0-9]{1,12}", sent_at):
        raise NotVerified("It doesn't say when it was signed.")
    if abs(time.time() - int(sent_at)) > TOLERANCE_SECONDS:
        raise NotVerified("It wasn't signed within 5 minutes of now. Check both machines' clocks.")
    return sent_at


VERIFIERS: dict[str, Callable[[HookRequest, str], Verified]] = {
    "github": _github,
    "stripe": _stripe,
    "slack": _slack,
    "standard": _standard,
    "token": _token,
}
