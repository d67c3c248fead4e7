"""Builds an operation's HTTP request from its arguments. Each value stays in its own place."""

import base64
import json
import mimetypes
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote, unquote, urlsplit

from runwright import http_reads
from runwright.errors import InvalidInput
from runwright.json_values import JsonObject, as_object
from runwright.tools.openapi.paths import TEMPLATE, Routes, leaves_its_path
from runwright.tools.source import Tool
from runwright.tools.upstream.config.entry import HEADER_NAME

BodyKind = Literal["json", "form", "multipart", "raw"]
Part = tuple[str, tuple[str | None, bytes, str | None]]
"""A part of a multipart body: its name, then its filename, content and media type."""

FILE: JsonObject = {
    "type": "object",
    "properties": {
        "filename": {"type": "string"},
        "content": {"type": ["string", "object"]},
        "base64": {"type": "string"},
        "content_type": {"type": "string"},
    },
    "additionalProperties": False,
}
FILE_NOTE = "A file, with its `content` as text or bytes, or else its `base64`."
DELIMITERS = {"spaceDelimited": "%20", "pipeDelimited": "%7C", "tabDelimited": "%09"}
RESERVED = {
    **dict.fromkeys(("query", "field"), ":/?@!$'()*,"),
    "cookie": ":/?@!$'()*=+",
    "path": "/",
}
"""What `allowReserved` leaves as it is. The other reserved characters would end the value."""
MOST_URL_CHARACTERS = 60_000


@dataclass(frozen=True, slots=True)
class Place:
    """Where an argument goes, and how it is written there."""

    location: str
    """`path`, `query`, `header`, `cookie`, `field` of the body, or the whole `body`."""
    name: str
    style: str = "form"
    """One of OpenAPI's styles, `json`, or `file`. A form's `field` may have none."""
    explode: bool = True
    allows_reserved: bool = False
    media_type: str | None = None


@dataclass(frozen=True, slots=True)
class Body:
    kind: BodyKind
    media_type: str
    is_always_sent: bool = False
    needs: tuple[str, ...] = ()
    """The arguments that the body must have, if it is sent."""


@dataclass
class Message:
    """A request, without the entry's keys."""

    path: str = ""
    """What follows the base URL."""
    query: list[str] = field(default_factory=list)
    headers: dict[str, str] = field(default_factory=dict)
    cookies: list[str] = field(default_factory=list)
    content: bytes | None = None
    parts: list[Part] = field(default_factory=list)


@dataclass(frozen=True, eq=False, kw_only=True)
class ApiOperation(Tool):
    """A tool that is one method on one path."""

    method: str
    base_url: str
    path: str
    """The spec's template, percent-encoded, which may end in a query."""
    places: dict[str, Place]
    body: Body | None
    accept: str
    gives_file: bool
    entry_names: frozenset[tuple[str, str]]
    """The location and lower-case name of each value that the entry sets, and no caller may."""
    routes: Routes
    """All of the spec's operations."""

    def check(self, arguments: JsonObject) -> None:
        message = self.message(arguments)
        path, query = urlsplit(self.base_url).path + message.path, "&".join(message.query)
        if len(path) + len(query) > MOST_URL_CHARACTERS:
            raise InvalidInput(f"the URL would be over {MOST_URL_CHARACTERS:,} characters")
        if leaves_its_path(message.path):
            raise InvalidInput("a value in the path can't be . or .., nor have one as a part")
        if other := self.routes.other(self.method, self.path, message.path):
            raise InvalidInput(
                f"with these values, the path would be that of {other!r}. "
                "If that is what you mean, call that tool"
            )
        # The entry may list any method as a read. Only GraphQL's body can say otherwise.
        is_graphql = self.method == "POST" and http_reads.GRAPHQL_PATH.fullmatch(path)
        request = ("POST" if is_graphql else "GET", "", f"{path}?{query}", message.headers)
        if self.read_only and not http_reads.is_read(*request, message.content or b""):
            raise InvalidInput(
                "this tool counts as a read, but these values could make it write. To send them "
                "with approval, list it in the entry's confirmTools, and not in readOnlyTools"
            )

    def message(self, arguments: JsonObject) -> Message:
        """Builds the request. Raises `InvalidInput` with a clause that has no full stop."""
        message = Message(headers={"accept": self.accept})
        in_path: dict[str, str] = {}
        fields: list[tuple[Place, Any]] = []
        for name, value in arguments.items():
            place = self.places.get(name) or Place("field", name, "")
            if place.location in ("field", "body"):
                fields.append((place, value))
            elif value is None:
                continue
            elif place.location == "path":
                in_path[place.name] = _in_path(place, value)
            elif place.location == "header":
                message.headers[place.name.lower()] = _in_header(place, value)
            else:
                pairs = message.query if place.location == "query" else message.cookies
                pairs += [self._unless_entrys(place, each) for each in _pairs(place, value)]
        filled = TEMPLATE.sub(lambda name: _filled(name[1], in_path), self.path)
        message.path, _, fixed = filled.partition("?")
        message.query[:0] = filter(None, [fixed])
        if self.body and (fields or self.body.is_always_sent):
            if missing := [name for name in self.body.needs if name not in arguments]:
                raise InvalidInput(f"{missing[0]!r} is required with the body's other fields")
            _add_body(message, self.body, fields)
        return message

    def _unless_entrys(self, place: Place, pair: str) -> str:
        """Refuses an object's key that would stand in for a value of the entry."""
        name = unquote(pair.partition("=")[0])
        if (place.location, name.lower()) in self.entry_names:
            raise InvalidInput(f"{name!r} is set by the server's entry, and can't be given")
        return pair


def _filled(name: str, values: dict[str, str]) -> str:
    if not values.get(name):
        raise InvalidInput(f"{name!r} is a part of the path, so it can't be empty")
    return values[name]


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else "" if value is None else _json(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _items(place: Place, value: Any, *, escaped: bool = True) -> list[str]:
    """Returns a value's items as text. An object gives `key=value` if exploded, else both."""
    safe = RESERVED.get(place.location, "") if place.allows_reserved else ""

    def spell(item: Any) -> str:
        return quote(_text(item), safe) if escaped else _text(item)

    if place.style == "json":
        return [spell(_json(value))]
    if not isinstance(value, dict):
        return [*map(spell, value)] if isinstance(value, list) else [spell(value)]
    pairs = [
        (spell(key), spell(item))
        for key, given in value.items()
        for item in (given if place.explode and isinstance(given, list) else [given])
        if item is not None
    ]
    return [*map("=".join, pairs)] if place.explode else [each for pair in pairs for each in pair]


def _in_path(place: Place, value: Any) -> str:
    if place.style == "matrix":
        return "".join(f";{pair.removesuffix('=')}" for pair in _pairs(place, value))
    items = _items(place, value)
    if place.style == "label":
        return "." + ("." if place.explode else ",").join(items)
    return DELIMITERS.get(place.style, ",").join(items)


def _in_header(place: Place, value: Any) -> str:
    delimiter = unquote(DELIMITERS.get(place.style, ","))
    items = [_one_line(place.name, each) for each in _items(place, value, escaped=False)]
    if not HEADER_NAME.fullmatch(place.name):
        raise InvalidInput(f"the spec's {place.name!r} is not a name that a header can have")
    return delimiter.join(items).strip()


def _one_line(name: str, text: str) -> str:
    if not text.isprintable():
        raise InvalidInput(f"{name!r} goes in a header, so it must be one line of printable text")
    return text


def _pairs(place: Place, value: Any) -> list[str]:
    """Writes a value as the `name=value` pairs of a query, a form, a cookie or a matrix."""
    name = quote(place.name, "$:@/,")
    if place.style == "deepObject":
        return _deep_pairs(name, value)
    items = _items(place, value)
    if not place.explode:
        return [f"{name}={DELIMITERS.get(place.style, ',').join(items)}"]
    is_spread = isinstance(value, dict) and place.style != "json"
    return items if is_spread else [f"{name}={item}" for item in items]


def _deep_pairs(name: str, value: Any) -> list[str]:
    """Writes `a[b]=1`. OpenAPI leaves lists and deeper levels open, so these follow Stripe."""
    if not isinstance(value, dict | list):
        return [f"{name}={quote(_text(value), '')}"]
    keyed = value.items() if isinstance(value, dict) else enumerate(value)
    nested = (_deep_pairs(f"{name}%5B{quote(str(key), '')}%5D", item) for key, item in keyed)
    return [pair for pairs in nested for pair in pairs]


def _add_body(message: Message, body: Body, fields: list[tuple[Place, Any]]) -> None:
    is_whole = bool(fields) and fields[0][0].location == "body"
    value = fields[0][1] if is_whole else {place.name: each for place, each in fields}
    media_type = body.media_type
    if is_whole and body.kind in ("form", "multipart"):
        fields = [(Place("field", name, ""), each) for name, each in as_object(value).items()]
    if body.kind == "multipart":
        message.parts = [part for each in fields if each[1] is not None for part in _parts(*each)]
        return
    if body.kind == "json":
        message.content = _json(value).encode()
    elif body.kind == "form":
        pairs = (_form_pairs(place, each) for place, each in fields if each is not None)
        message.content = "&".join(pair for each in pairs for pair in each).encode()
    elif isinstance(value, str):
        message.content = value.encode()
    else:
        _, message.content, media_type = _file(fields[0][0], value)
    message.headers["content-type"] = media_type


def _form_pairs(place: Place, value: Any) -> list[str]:
    """Writes a form's field. With no style, a list is repeated and an object is JSON."""
    return _pairs(place, _json(value) if isinstance(value, dict) and not place.style else value)


def _parts(place: Place, value: Any) -> list[Part]:
    if place.style not in ("", "file", "json"):
        pairs = (pair.partition("=") for pair in _pairs(place, value))
        return [(unquote(name), (None, unquote(text).encode(), None)) for name, _, text in pairs]
    parts: list[Part] = []
    for item in value if isinstance(value, list) and place.style != "json" else [value]:
        keys = as_object(item).keys()
        if place.style == "file" or ("filename" in keys and keys <= FILE["properties"].keys()):
            parts.append((place.name, _file(place, item)))
        elif place.style == "json" or isinstance(item, dict | list):
            parts.append((place.name, (None, _json(item).encode(), "application/json")))
        else:
            parts.append((place.name, (None, _text(item).encode(), None)))
    return parts


def _file(place: Place, given: JsonObject) -> tuple[str, bytes, str]:
    """Returns a file's name, content and media type. Guests send bytes as `{"base64": …}`."""
    content = given.get("content")
    encoded = given.get("base64", as_object(content).get("base64"))
    if isinstance(content, str) == isinstance(encoded, str):
        raise InvalidInput(f"the file {place.name!r} needs either a `content` or a `base64`")
    try:
        data = content.encode() if isinstance(content, str) else _from_base64(str(encoded))
    except ValueError:
        raise InvalidInput(f"the `base64` of the file {place.name!r} is not base64") from None
    filename = _one_line("filename", str(given.get("filename") or place.name))
    media_type = given.get("content_type") or place.media_type or mimetypes.guess_type(filename)[0]
    return filename, data, _one_line("content_type", str(media_type or "application/octet-stream"))


def _from_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)
