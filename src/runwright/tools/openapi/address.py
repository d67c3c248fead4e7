"""Decides where an entry's requests go, and which of its values are keys."""

import base64
import contextlib
import re
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urljoin, urlsplit

from runwright.json_values import JsonObject, as_list, as_object
from runwright.nofollow import leads_through
from runwright.rights import Rights
from runwright.secret_filter import SecretFilter, spellings
from runwright.settings.hosts import DEFAULT_PORTS
from runwright.tools.openapi.document import SpecError
from runwright.tools.upstream.config.entry import (
    MIN_SECRET_LENGTH,
    Address,
    ServerEntry,
    is_web_address,
)

KEY_NAME = re.compile(r"(?i)key|token|secret|auth(?!or\b)|passw|cookie|session|signat|credential")
HARMLESS_NAME = re.compile(r"(?i)(.*[-_])?(accept|agent|email|language|user|username|version)")
KEY_IN_A_LIST = re.compile(r'(?i)(?:key|token|secret)="?([^\s",;]+)')
"""A key that is a part of a header's value, as in `Token token="KEY"`."""
KEY_IN_A_PATH = re.compile(r"[^/]{16,}")
PLACEHOLDER_HOST = re.compile(r"(?i)example|\byour|\bmy[-_]?(company|domain|instance|org|site)")
LOOPBACK = ("127.0.0.1", "::1", "localhost")


class ApiAddress:
    """An `openapi` entry. Its own address is its `baseUrl`, or else the URL of its spec."""

    def __init__(self, entry: ServerEntry, address: Address, rights: Rights) -> None:
        self.name = entry.name
        self.confirm_tools = (*entry.access.confirm_tools, *rights.confirm_tools)
        self.spec = str(address.openapi)
        self.is_remote = "://" in self.spec
        self.has_base_url = address.url is not None
        self._own_url = address.url or (self.spec if self.is_remote else "")
        own = urlsplit(self._own_url)
        self.query = own.query if self.has_base_url else ""
        given = {name.lower(): value for name, value in address.headers.items()}
        self.headers = login_header(self._own_url) | given
        self.cookies = [*filter(None, map(str.strip, self.headers.get("cookie", "").split(";")))]
        self.entry_names = frozenset(
            [("header", name) for name in self.headers]
            + [("query", name.lower()) for name, _ in parse_qsl(self.query, True)]
            + [("cookie", pair.partition("=")[0].lower()) for pair in self.cookies]
        )
        self._variables = entry.substituted
        self._writable = {folder for folder, may_write in rights.folders.items() if may_write}
        self._key_names: set[str] = set()
        self.hide_keys({})

    def hide_keys(self, spec: JsonObject) -> None:
        """Builds the filters of replies. The spec's security schemes name more of the keys.

        `secrets` is for every reply. `in_errors` also hides the long parts of the base URL's path,
        which may be keys, or else ids that the data needs.
        """
        schemes = as_object(spec.get("components")).get("securitySchemes")
        for scheme in as_object(schemes or spec.get("securityDefinitions")).values():
            self._key_names.add(str(as_object(scheme).get("name")).lower())
        keys = self._keys()
        in_path = KEY_IN_A_PATH.findall(urlsplit(self._own_url).path) if self.has_base_url else []
        self.secrets, self.in_errors = _hiding(keys), _hiding({*keys, *in_path})

    def is_own(self, url: str) -> bool:
        """Says whether the entry's keys may go to a URL."""
        return is_web_address(url) and origin_of(url) == origin_of(self._own_url)

    def redacted(self, text: str) -> str:
        return self.in_errors.redacted(text.encode(errors="replace")).decode(errors="replace")

    def base_url(self, spec: JsonObject) -> str:
        """Returns the URL under which the spec's paths are. Raises unless the entry permits it."""
        if self.has_base_url:
            return bare(self._own_url)
        servers = _servers(spec, urlsplit(self._own_url).scheme)
        usable = [each for each in self._urls(servers) if is_web_address(each) and "{" not in each]
        if allowed := [each for each in usable if self._may_choose(each, servers)]:
            return bare(allowed[0])
        if not usable:
            raise SpecError('it names no usable server. Add the API\'s "baseUrl" to the entry')
        raise SpecError(
            "requests and keys go only to an address that the entry names. "
            f'If the spec\'s server is right, add "baseUrl": "{bare(usable[0])[:200]}"'
        )

    def moved(self, spec: JsonObject, servers: list[Any]) -> str | None:
        """Returns the base URL of an operation with its own `servers`, if that is another."""
        usual, urls = self._urls(as_list(spec.get("servers"))), self._urls(servers)
        if not (urls and {*urls}.isdisjoint(usual)):
            return None
        base = self.base_url(spec)
        for url in sorted(urls, key=lambda each: origin_of(each) != origin_of(base)):
            if url.startswith("/") or origin_of(url) in map(origin_of, [base, *usual]):
                return bare(urljoin(base, "/" + urlsplit(url).path.lstrip("/")))
        raise SpecError(
            f'it is served by {urls[0][:200]!r}. Add a second entry with that as its "baseUrl"'
        )

    def _may_choose(self, url: str, servers: list[Any]) -> bool:
        """Says whether the spec may choose this one of its servers, in an entry with no `baseUrl`.

        A file is the operator's own word, unless code can change it. Keys still go to no server
        that may be a stranger's, such as a placeholder or one of several, and not in the clear.
        """
        if self.is_remote:
            return self.is_own(url)
        if leads_through(Path(self.spec), self._writable):
            return False
        parts = urlsplit(url)
        hosts = {"".join(str(as_object(each).get("url")).split("/")[2:3]) for each in servers}
        is_certain = hosts == {parts.netloc} and not PLACEHOLDER_HOST.search(parts.netloc)
        is_private = parts.scheme == "https" or parts.hostname in LOOPBACK
        return not self.headers or (is_certain and is_private)

    def _urls(self, servers: list[Any]) -> list[str]:
        """Returns servers' URLs, with their variables' defaults, and relative to the spec's own."""
        urls = []
        for server in map(as_object, servers):
            url = str(server.get("url") or "/").strip()
            for name, variable in as_object(server.get("variables")).items():
                if (default := as_object(variable).get("default")) is not None and len(url) < 2000:
                    url = url.replace(f"{{{name}}}", str(default)[:200])
            try:
                urlsplit(url).port  # noqa: B018
            except ValueError:
                continue
            urls.append(urljoin(self.spec if self.is_remote else "", url))
        return urls

    def _keys(self) -> set[str]:
        """Returns the values to keep out of replies. Hiding any other would garble the data."""
        urls = [urlsplit(each) for each in (self._own_url, self.spec if self.is_remote else "")]
        sent = [*self.headers.items(), *(pair for url in urls for pair in parse_qsl(url.query))]
        sent += [("cookie", pair.partition("=")[2]) for pair in self.cookies]
        sent = [(name, value) for name, value in sent if not HARMLESS_NAME.fullmatch(name)]
        keys = {v for name, v in sent if KEY_NAME.search(name) or name.lower() in self._key_names}
        keys |= {value.rpartition(" ")[2] for value in keys}
        keys |= {key for value in keys for key in KEY_IN_A_LIST.findall(value)}
        texts = "\n".join([*(value for _, value in sent), *(url.query for url in urls)])
        others = "\n".join([*self.headers.values(), *(url.path for url in urls)])
        for name, value in ((name, value.strip()) for name, value in self._variables.items()):
            is_named_as_key = KEY_NAME.search(name) and not HARMLESS_NAME.fullmatch(name)
            if value in texts or (is_named_as_key and value in others):
                keys.add(value)
        keys |= {unquote(url.password or url.username or "") for url in urls}
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                user, _, password = base64.b64decode(token).decode().partition(":")
                keys.add(password or user)
        return keys


def _hiding(keys: set[str]) -> SecretFilter:
    spelled = (spellings(key.encode(), b"***") for key in keys if len(key) >= MIN_SECRET_LENGTH)
    return SecretFilter({form: hidden for forms in spelled for form, hidden in forms.items()})


def login_header(url: str) -> dict[str, str]:
    """Returns the header for a URL's `user:password@`, if it has that."""
    if (parts := urlsplit(url)).username is None:
        return {}
    login = unquote(f"{parts.username}:{parts.password or ''}").encode()
    return {"authorization": f"Basic {base64.b64encode(login).decode()}"}


def origin_of(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS.get(parts.scheme, 0)


def bare(url: str) -> str:
    """Returns a URL with no login, query or final slash."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def _servers(spec: JsonObject, own_scheme: str) -> list[Any]:
    if "openapi" in spec:
        return as_list(spec.get("servers")) or [{}]
    path = "/" + str(spec.get("basePath") or "").lstrip("/")
    if not spec.get("host"):
        return [{"url": path}]
    schemes = as_list(spec.get("schemes")) or [own_scheme or "https"]
    ordered = sorted(schemes, key=lambda each: each != "https")
    return [{"url": f"{scheme}://{spec['host']}{path}"} for scheme in ordered]
