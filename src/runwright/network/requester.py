"""Takes one user's requests through their checks and the gate, adds secrets, and sends them."""

import base64
import contextlib
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from runwright.errors import InvalidInput, RunwrightError
from runwright.gate.effect import Effect, Stage, Target
from runwright.gate.results import OutcomeUnknown, Reply, ToolResult
from runwright.gate.stages import send
from runwright.network.effects import as_effect
from runwright.network.retries import OpenWrites, Write
from runwright.network.secrets import Secrets
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.secret_filter import SecretFilter
from runwright.settings.hosts import HostPattern, any_matches
from runwright.transport.addresses import AddressRule
from runwright.transport.bodies import BodyLimits, Spool, boundary_of
from runwright.transport.compression import GZIP, as_stored, compressions, decompressed
from runwright.transport.messages import (
    PARTIAL,
    SMALL_BODY,
    Client,
    FinishedReply,
    Request,
    RequestFailed,
    Response,
    Upload,
    has_body,
    header,
    without,
)
from runwright.transport.upstream import Upstream
from runwright.work import current_rights, current_scopes, innermost


@dataclass(frozen=True)
class RequestConfig:
    """What all users' requests share."""

    rights: Rights
    secrets: Secrets
    limits: BodyLimits
    timeout: float
    spool_folder: Path
    own_address: tuple[str, int]


class Requester:
    def __init__(self, config: RequestConfig, user: str) -> None:
        self.limits = config.limits
        self._config = config
        self._user = user
        self._upstreams: dict[tuple[object, ...], Upstream] = {}
        self._spool = Spool(config.spool_folder, config.limits)
        self._open_writes: dict[str | None, OpenWrites] = {}

    async def request(self, broker: Broker, request: Request, client: Client) -> FinishedReply:
        """Returns a request's reply, or raises `RequestFailed`.

        `client.take` isn't called if the reply is already known, as in a replay or a retry.
        """
        if (gate := broker.gate) is None or broker.fetch is None:
            message = "HTTP requests are not offered to this code."
            raise RequestFailed(message, "refused", "unavailable")
        rights = current_rights(self._config.rights)
        async with contextlib.AsyncExitStack() as stack:
            try:
                self._check(request, rights)
                if isinstance(request.body, Upload) and _must_know_bodies(rights):
                    holding = self._spool.holding(request.body, boundary_of(request.headers))
                    request = replace(request, body=await stack.enter_async_context(holding))
            except RunwrightError as error:
                return _received(await gate(as_effect(request, partial(_refuse, error))))
            writes, upstream = self._writes_of(broker), self._upstream_for(rights)
            gated = _GatedRequest(request, partial(self._send, upstream, request, client))
            if request.is_read:
                return await writes.read(request, client, gated.through(gate))
            key = gated.effect.fingerprint
            return await writes.once(request, key, client, partial(gated.through, gate))

    def close(self) -> None:
        for upstream in self._upstreams.values():
            upstream.close()

    def _upstream_for(self, rights: Rights) -> Upstream:
        """Returns the connection pool for these rights, which decide the permitted addresses."""
        key = (rights.allow_host, rights.secret, rights.allow_network)
        if key not in self._upstreams:
            hosts = rights.hosts_of(self._user)
            rule = AddressRule(hosts, *self._config.own_address, rights.allow_network)
            self._upstreams[key] = Upstream(rule, self._config.timeout)
        return self._upstreams[key]

    def _writes_of(self, broker: Broker) -> OpenWrites:
        """Returns the current execution's open writes, which are dropped with its broker."""
        execution = innermost(current_scopes(), "execution")
        if execution not in self._open_writes:
            self._open_writes[execution] = OpenWrites()
            weakref.finalize(broker, self._open_writes.pop, execution)
        return self._open_writes[execution]

    def _check(self, request: Request, rights: Rights) -> None:
        """Raises if the rights, the secrets' grants or the size limit forbid a request."""
        origin, hosts = request.origin, rights.hosts_of(self._user)
        if not (rights.allow_network or any_matches(hosts, origin.host, origin.port)):
            raise InvalidInput(
                f"{origin.authority} is not an allowed host. The operator can allow it with "
                f"--allow-host {origin.authority}."
            )
        if barred := rights.barred_by(HostPattern(origin.host, origin.port)):
            raise InvalidInput(
                f"{origin.authority} is not among the hosts that this saved tool `uses`: "
                f"{', '.join(barred[1]) or 'it has none'}. Save {barred[0]} again with that host."
            )
        if rights.read_only and not request.is_read:
            raise InvalidInput(
                f"--read-only lets only reads through, and this {request.method} to "
                f"{origin.authority} is a write."
            )
        self._config.secrets.check(request, self._user, rights)
        body = request.body
        self.limits.check_size(body.length if isinstance(body, Upload) else len(body))

    async def _send(
        self, upstream: Upstream, request: Request, client: Client, write: Write | None
    ) -> tuple[Reply, FinishedReply | None]:
        """Sends a request. Returns the journal's entry, and the client's reply if it came whole."""
        swapped, redactor = self._config.secrets.swap(request)
        outgoing = _asking_for_readable(swapped) if redactor else swapped
        try:
            async with upstream.send(outgoing, has_secret=swapped != request) as (raw, abort):
                response = self._cleaned(request, raw, redactor)
                try:
                    if has_body(request.method, raw.status):
                        self.limits.check_size(raw.length)
                    # A retry may have taken the first client's place by now.
                    body = await ((write and write.client) or client).take(response, abort)
                except RunwrightError as error:
                    return _lost(request, raw.status, error), None
        except OutcomeUnknown as error:
            if request.is_read:
                return Reply(error=str(error)), None
            raise
        received = FinishedReply(
            raw.status, response.reason, response.headers, response.length, body
        )
        data = received.to_json() if _is_recorded() else None
        return Reply(data, _error_of(raw.status), status=raw.status), received

    def _cleaned(self, request: Request, response: Response, redactor: SecretFilter) -> Response:
        """Returns the reply with no secret in it, and within the limits."""
        reason, headers = response.reason, response.headers
        length, pieces = response.length, response.pieces
        is_empty = not has_body(request.method, response.status)
        codings = compressions(headers) if redactor and not is_empty else []
        if codings and _expects_stored_bytes(request, response, codings):
            pieces = as_stored(response, redactor, self.limits)
        elif codings:
            length, pieces = None, decompressed(pieces, *codings)
            headers = without(headers, [b"content-encoding"])
        pieces = self.limits.enforce(pieces)
        is_small = is_empty or (length is not None and length <= SMALL_BODY)
        if redactor:
            reason, headers = redactor.redacted(reason), redactor.headers(headers)
            is_length_fixed = response.status == PARTIAL or (length is not None and not is_small)
            is_compressed = bool(codings and compressions(headers))
            pieces = redactor.stream(pieces, keep_length=is_length_fixed or is_compressed)
        return Response(response.status, reason, headers, length, pieces, is_small)


class _GatedRequest:
    """Takes one permitted request through the gate, and keeps the reply if it is really sent."""

    def __init__(
        self,
        request: Request,
        deliver: Callable[[Write | None], Awaitable[tuple[Reply, FinishedReply | None]]],
    ) -> None:
        self.effect = as_effect(request, self._resolve)
        names = (self.effect.server, self.effect.tool, self.effect.arguments)
        self._target = Target(*names, self._send, read_only=request.is_read)
        self._deliver = deliver
        self._write: Write | None = None
        self._live: FinishedReply | None = None

    async def through(self, gate: Stage, write: Write | None = None) -> FinishedReply:
        """Returns the host's reply, or the journal's if an earlier attempt sent the request."""
        self._write = write
        result = await gate(self.effect)
        if self._live:
            return self._live
        recorded = _received(result)
        if recorded.body is not None:
            return recorded
        if self._target.read_only:  # It passed the gate in an earlier attempt.
            result = await send(replace(self.effect, target=self._target))
            return self._live or _received(result)
        raise RequestFailed(
            f"This request was sent earlier, and answered with HTTP {recorded.status}. That "
            "reply was too large to keep, and a write is never sent twice.",
            result["outcome"],
            "unavailable",
        )

    async def _resolve(self, _effect: Effect, _rights: Rights) -> Target:
        return self._target

    async def _send(self) -> Reply:
        if self._write:
            self._write.has_gone_out = True
        reply, self._live = await self._deliver(self._write)
        return reply


async def _refuse(error: RunwrightError, _effect: Effect, _rights: Rights) -> Target:
    raise error


def _must_know_bodies(rights: Rights) -> bool:
    """Whether an upload must be read whole before it is sent.

    A person approves exactly what goes out, and a run tells its writes apart by their bodies.
    """
    return rights.confirm != "off" or bool(rights.confirm_tools) or _is_recorded() or rights.dry_run


def _expects_stored_bytes(request: Request, response: Response, codings: list[bytes]) -> bool:
    """Whether the client wants a compressed body unchanged.

    Object stores label a compressed file with an encoding, whatever the client asks for.
    """
    if response.status == PARTIAL:
        return True
    is_file = request.target.partition(b"?")[0].endswith(b"gz") and codings[0] in GZIP
    return is_file or not _takes_gzip(request)


def _takes_gzip(request: Request) -> bool:
    return b"gzip" in (header(request.headers, b"accept-encoding") or b"").lower()


def _asking_for_readable(request: Request) -> Request:
    """Limits a request's Accept-Encoding to what can be searched for secrets."""
    is_whole = header(request.headers, b"range") is None
    wanted = (b"Accept-Encoding", b"gzip" if _takes_gzip(request) and is_whole else b"identity")
    return replace(request, headers=[*without(request.headers, [b"accept-encoding"]), wanted])


def _is_recorded() -> bool:
    """Whether the request's reply is kept: in a run, or in a saved tool that keeps state."""
    return any(innermost(current_scopes(), kind) for kind in ("run", "job"))


def _error_of(status: int) -> str | None:
    return f"HTTP {status}" if status >= 400 else None


def _lost(request: Request, status: int, error: RunwrightError) -> Reply:
    """Returns the journal's entry for a reply whose body was lost.

    A write that the host has accepted stays `ok`, so that a run doesn't send it again.
    """
    cause = str(error).rstrip(".")
    cause = cause[:1].lower() + cause[1:]
    problem = (
        f"{request.origin.authority} answered with HTTP {status}, but its reply is lost: {cause}."
    )
    failure = problem if request.is_read else _error_of(status)
    return Reply({"problem": problem}, failure, status=status)


def _received(result: ToolResult) -> FinishedReply:
    """Rebuilds a reply from the gate's result. Raises if the result is a failure."""
    if result["successful"] and result["data"] is None:  # A person has said that it arrived.
        return FinishedReply(200, b"OK", [], 0, b"")
    data = result["data"] or {"problem": result["error"]}
    if "problem" in data:
        raise RequestFailed(data["problem"], result["outcome"], result["error_code"])
    return FinishedReply(
        result["status"],
        data["reason"].encode("latin-1"),
        [(name.encode(), value.encode("latin-1")) for name, value in data["headers"]],
        data["length"],
        None if data["body"] is None else base64.b64decode(data["body"]),
    )
