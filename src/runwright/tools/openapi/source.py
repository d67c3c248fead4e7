"""An `openapi` entry as a source of tools. It loads the spec, and keeps a copy in the home."""

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import time
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from stat import S_ISREG
from typing import TYPE_CHECKING

import pydantic_core

from runwright.concurrency import cancel_and_wait
from runwright.errors import RunwrightError, Unavailable
from runwright.gate.results import Reply
from runwright.json_values import JsonObject
from runwright.settings.tools import ToolSettings
from runwright.store.files import delete_older, write_atomically
from runwright.tools.openapi.address import ApiAddress, bare
from runwright.tools.openapi.document import JSON_START, MOST_SPEC_BYTES, SpecError, parse
from runwright.tools.openapi.operations import Catalog, catalog_of
from runwright.tools.openapi.requests import ApiOperation
from runwright.tools.source import Tool
from runwright.tools.upstream.config.file import Reader
from runwright.unicode import decode, to_utf8

if TYPE_CHECKING:
    from runwright.tools.openapi.client import ApiClient

RENEWAL_WAIT_SECONDS = 2
"""How long a call waits for a newer spec, before it goes on with the copy."""
RETRY_SECONDS = 300
KEEP_SECONDS = 400 * 86_400

logger = logging.getLogger(__name__)


class OpenApiSource:
    kind = "openapi"
    takes_any_slug = False

    def __init__(self, address: ApiAddress, settings: ToolSettings, read: Reader) -> None:
        self.warning: str | None = None
        """Why the tools come from an old copy of the spec, if they do."""
        self._address = address
        self._settings = settings
        self._read = read
        # The entry's keys are no part of the name, so that the copy outlasts a new key.
        name = hashlib.sha256(ascii([address.name, address.spec]).encode()).hexdigest()
        self._copy = settings.home / "specs" / name
        self._catalog: Catalog | None = None
        self._digest = b""
        self._file_version: tuple[int, ...] | None = None
        self._fetched_at = 0.0
        self._renew_at = 0.0
        self._stop_waiting_at = 0.0
        self._lock = asyncio.Lock()
        self._loading: asyncio.Task[Catalog | RunwrightError] | None = None
        self._calls = 0
        self._closed = False

    @property
    def skipped(self) -> dict[str, str]:
        return self._catalog.skipped if self._catalog else {}

    @property
    def is_busy(self) -> bool:
        return self._calls > 0

    async def tools(self, *, fresh: bool = False) -> tuple[Tool, ...]:
        if self._address.is_remote and self._loading is None:
            async with self._lock:
                if self._catalog is None:
                    await asyncio.to_thread(self._load_copy)
        if self._catalog and not fresh and self._is_current():
            return self._catalog.tools
        if self._closed:
            raise self._retired()
        if self._loading is None or self._loading.done():
            # Use a task, so that all callers share one load and none of them can cancel it.
            self._loading = asyncio.create_task(self._load())
            self._stop_waiting_at = time.monotonic() + RENEWAL_WAIT_SECONDS
        loading, copy = self._loading, self._catalog if self._address.is_remote else None
        if copy and not fresh:
            await asyncio.wait([loading], timeout=max(0, self._stop_waiting_at - time.monotonic()))
            if not loading.done():
                return copy.tools
        await asyncio.wait([loading])
        result = self._retired() if loading.cancelled() else loading.result()
        if isinstance(result, RunwrightError):
            raise type(result)(*result.args)
        return result.tools

    async def prepare(self) -> tuple[Tool, ...]:
        return await self.tools()

    async def call(self, tool: Tool, arguments: JsonObject) -> Reply:
        if not isinstance(tool, ApiOperation):  # It is the server's instructions.
            return Reply(tool.description)
        if self._closed:
            raise self._retired()
        self._calls += 1
        try:
            return await self._client.call(tool, arguments)
        finally:
            self._calls -= 1

    async def aclose(self) -> None:
        self._closed = True
        if self._loading:
            await cancel_and_wait(self._loading)
        if "_client" in vars(self):
            self._client.close()

    @cached_property
    def _client(self) -> "ApiClient":
        from runwright.tools.openapi.client import ApiClient

        return ApiClient(self._address, self._settings)

    def _is_current(self) -> bool:
        if self._address.is_remote:
            return time.time() < self._renew_at
        with contextlib.suppress(OSError):
            return _version(os.stat(self._address.spec)) == self._file_version
        return False

    async def _load(self) -> Catalog | RunwrightError:
        """Reads the spec anew. If a remote one can't be used, the earlier one stays."""
        address, ttl = self._address, self._settings.tool_list_ttl
        try:
            if not address.is_remote:
                return await asyncio.to_thread(self._load_file)
            catalog = await asyncio.to_thread(self._adopt, _as_utf8(await self._download()))
        except RunwrightError as error:
            place = bare(address.spec) if address.is_remote else address.spec
            cause = f"The spec of {address.name!r}, {place}, can't be used: {error}"
            problem = address.redacted(f"{cause.rstrip('.')}.")
            if not (address.is_remote and self._catalog):
                return Unavailable(problem)
            day = datetime.fromtimestamp(self._fetched_at, UTC).date()
            self.warning = f"{problem} Its copy of {day} is in use."
            self._renew_at = time.time() + min(ttl, RETRY_SECONDS)
            logger.warning("%s", self.warning)
            return self._catalog
        self._fetched_at, self._renew_at, self.warning = time.time(), time.time() + ttl, None
        return catalog

    async def _download(self) -> bytes:
        from runwright.tools.openapi.client import NeedsKeys

        address = self._address
        if not address.has_base_url:
            # The spec may yet turn out to be on another host than the one that the keys are for.
            with contextlib.suppress(NeedsKeys):
                return await self._client.fetch_spec(with_keys=False)
        return await self._client.fetch_spec(with_keys=address.is_own(address.spec))

    def _load_file(self) -> Catalog:
        try:
            status = os.stat(self._address.spec)
            if not S_ISREG(status.st_mode) or status.st_size > MOST_SPEC_BYTES:
                raise SpecError(f"it must be a file of at most {MOST_SPEC_BYTES:,} bytes")
            data = to_utf8(self._read(Path(self._address.spec)))
        except OSError as error:
            raise SpecError(f'{error.strerror}. Fix the entry\'s "openapi"') from None
        except UnicodeError:
            raise SpecError("it is not UTF-8 text. Save it as UTF-8") from None
        catalog = self._adopt(data)
        self._file_version = _version(status)
        return catalog

    def _load_copy(self) -> None:
        with contextlib.suppress(OSError, RunwrightError):
            fetched_at = self._copy.stat().st_mtime
            digest, _, data = self._copy.read_bytes().partition(b"\n")
            catalog = catalog_of(parse(data), self._address, self._settings.max_tools_per_server)
            self._fetched_at, self._renew_at = fetched_at, fetched_at + self._settings.tool_list_ttl
            self._catalog, self._digest = catalog, digest

    def _adopt(self, data: bytes) -> Catalog:
        """Makes a spec the current one. An unchanged spec keeps its tools, and so its index.

        The copy is the digest of the spec as it was read, and then the spec as JSON. So it also
        spares a YAML file from being parsed at each start, which is 30 times slower.
        """
        digest, is_json = hashlib.sha256(data).hexdigest().encode(), JSON_START.match(data)
        is_copied = self._address.is_remote or not is_json
        if is_copied and self._catalog is None and _starts_with(self._copy, digest):
            self._load_copy()
        if self._catalog and digest == self._digest:
            with contextlib.suppress(OSError):
                os.utime(self._copy)
            return self._catalog
        spec = parse(data)
        catalog = catalog_of(spec, self._address, self._settings.max_tools_per_server)
        if is_copied:
            with contextlib.suppress(OSError, ValueError):
                delete_older(self._copy.parent, KEEP_SECONDS)
                as_json = data if is_json else pydantic_core.to_json(spec)
                write_atomically(self._copy, digest + b"\n" + as_json)
        self._catalog, self._digest = catalog, digest
        return catalog

    def _retired(self) -> Unavailable:
        name = self._address.name
        return Unavailable(f"{name!r} was shut down, or its entry changed. Try again.")


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_ctime_ns, status.st_size


def _starts_with(path: Path, start: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(start)) == start
    return False


def _as_utf8(data: bytes) -> bytes:
    """Converts a spec only if it must, since as text it takes up to four times the memory."""
    return data if json.detect_encoding(data) == "utf-8" else to_utf8(decode(data, "replace"))
