"""Describes a request to the gate: what a person is shown, and which requests are identical."""

import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable

from runwright.gate.effect import Effect, Target
from runwright.json_values import JsonObject
from runwright.rights import Rights
from runwright.transport.bodies import BodyDigest, boundary_of
from runwright.transport.messages import SMALL_BODY, Request, Upload, as_text

MOST_SHOWN_BYTES = 256 * 1024
PREVIEW_BYTES = 2000
PER_TRY_HEADER = re.compile(
    r"""
    (.*-)?(retry|retries|attempts?)(-(count|num|number))?
    | (.*-)?(request|correlation|invocation|trace)-?id
    | traceparent | tracestate | baggage | b3 | x-b3-.* | sentry-trace | newrelic | x-datadog-.*
    | x-cloud-trace-context | elastic-apm-traceparent
    | date | x-amz-date | x-ms-date
    | amz-sdk-request | x-goog-api-client | x-stainless-read-timeout | x-stripe-client-telemetry
    """,
    re.VERBOSE,
)
"""Headers that count, trace or time a request. Stored journals depend on this list."""
# AWS signs those headers too, so only the key's id is the same in each try.
AWS_SIGNATURE = re.compile(r"^(AWS4-\S+ Credential=[^/]*)/.*")


def as_effect(request: Request, resolve: Callable[[Effect, Rights], Awaitable[Target]]) -> Effect:
    """Describes a request as the guest wrote it, with placeholders and no secrets."""
    arguments: JsonObject = {"url": request.url, "headers": as_text(request.headers)}
    if request.body:
        arguments["body"] = _shown(request.body)

    def identify() -> tuple[str, JsonObject]:
        return request.method, _identity(request, arguments)

    return Effect("request", request.origin.authority, request.method, arguments, resolve, identify)


def lasting_headers(given: dict[str, str]) -> dict[str, str]:
    """Returns the headers without the parts that a client changes from one try to the next."""
    headers = {name: value for name, value in given.items() if not PER_TRY_HEADER.fullmatch(name)}
    if "authorization" in headers:
        headers["authorization"] = AWS_SIGNATURE.sub(r"\1", headers["authorization"])
    return headers


def _identity(request: Request, arguments: JsonObject) -> JsonObject:
    """Returns the arguments without what a client changes when it sends a request again."""
    given: dict[str, str] = arguments["headers"]
    headers = lasting_headers(given)
    identity, body = arguments | {"headers": headers}, request.body
    if boundary := boundary_of(request.headers):
        headers["content-type"] = given["content-type"].replace(boundary.decode("latin-1"), "")
    if isinstance(body, Upload) and body.parts_sha256:
        identity["body"] = body.parts_sha256
    elif boundary or (isinstance(body, Upload) and not body.sha256):
        digest = BodyDigest(boundary)
        digest.update(body.start[:SMALL_BODY] if isinstance(body, Upload) else body)
        length = body.length if isinstance(body, Upload) else None
        identity["body"] = [digest.hexdigest(), length]
    return identity


def _shown(body: bytes | Upload) -> str | JsonObject:
    """Returns a short text body whole, and for any other its size, digest and start."""
    if isinstance(body, Upload):
        size, start, digest = body.length, body.start, body.sha256
    else:
        with contextlib.suppress(UnicodeError):
            if len(body) <= MOST_SHOWN_BYTES:
                return body.decode()
        size, start, digest = len(body), body, hashlib.sha256(body).hexdigest()
    preview = start[:PREVIEW_BYTES].decode(errors="replace")
    return {"size": size, "sha256": digest, "starts_with": preview}
