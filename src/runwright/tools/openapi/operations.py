"""Turns each operation of a Swagger 2.0 or OpenAPI 3 spec into a tool."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from runwright.errors import LimitExceeded
from runwright.gate import policy
from runwright.json_values import JsonObject, as_list, as_object
from runwright.names import python_name
from runwright.tools.openapi.address import ApiAddress
from runwright.tools.openapi.arguments import JSON_TYPE, ArgumentList, from_swagger, swagger_style
from runwright.tools.openapi.document import SpecError, resolved
from runwright.tools.openapi.paths import Routes, template_of
from runwright.tools.openapi.requests import ApiOperation
from runwright.tools.openapi.schemas import SchemaWriter, is_file
from runwright.tools.source import DESCRIPTION, INSTRUCTIONS, Tool, server_description

METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "query", "trace")
MOST_NAME = 120
MOST_TEXT = 4000
USAGE = "Each tool is one HTTP request. Its result also has `status`, and `headers` for paging."
DOWNLOAD: JsonObject = {
    "type": "object",
    "properties": {key: {"type": "string"} for key in ("base64", "content_type", "filename")},
    "required": ["base64", "content_type"],
}


@dataclass(frozen=True)
class Catalog:
    """All that is kept of a spec."""

    tools: tuple[Tool, ...]
    skipped: dict[str, str]
    """Why each operation that isn't offered is not, by its name."""


class _Listed(NamedTuple):
    method: str
    path: str
    path_item: JsonObject
    operation: Any


def catalog_of(spec: JsonObject, address: ApiAddress, most_tools: int) -> Catalog:
    """Makes a tool of each operation. One that can't be understood costs only itself."""
    skipped: dict[str, str] = {}

    def skip(name: str, what: str, error: Exception) -> None:
        cause = "its schemas are nested too deeply" if isinstance(error, RecursionError) else error
        skipped[name] = f"{address.name}: {what[:400]} is not offered, since {cause}."

    listed: list[_Listed] = []
    for path, item in (as_object(spec.get("paths")) | as_object(spec.get("x-ms-paths"))).items():
        try:
            listed += () if path.startswith("x-") else _operations(path, resolved(spec, item or {}))
        except SpecError as error:
            skip(path, f"the path {path}", error)
        if len(listed) > most_tools:
            raise SpecError(f"it has over {most_tools:,} operations (--max-tools-per-server)")
    address.hide_keys(spec)
    builder, tools = _Builder(spec, address), list[Tool]()
    for name, each in zip(_names(listed), listed, strict=True):
        try:
            tools.append(builder.tool(name, each))
        except LimitExceeded as error:
            raise SpecError(*error.args) from None
        except (SpecError, RecursionError) as error:
            skip(name, f"{name} ({each.method} {each.path})", error)
    if not (listed or skipped):
        raise SpecError('it has no operations under "paths"')
    about = _joined(as_object(spec.get("info")), "title", "description")
    text = f"{USAGE}\n\n{about}".strip()
    instructions = Tool(INSTRUCTIONS, text, {"properties": {}}, read_only=True, is_extra=True)
    return Catalog((*tools, instructions, server_description(about)), skipped)


def _operations(path: str, item: JsonObject) -> Iterator[_Listed]:
    usual = {key: value for key, value in item.items() if key.lower() in METHODS}
    for method, operation in (usual | as_object(item.get("additionalOperations"))).items():
        yield _Listed(method.upper(), path, item, operation)


def _names(listed: list[_Listed]) -> list[str]:
    """Names each operation by its `operationId`, or else by its method and path.

    If several share an id, none keeps it. A rule for one could otherwise pass to another.
    """
    ids = [str(as_object(each.operation).get("operationId") or "").strip() for each in listed]
    ids = ["".join(each if each.isprintable() else "_" for each in given) for given in ids]
    counts = Counter(python_name(each) for each in [*ids, DESCRIPTION, INSTRUCTIONS] if each)
    wanted = []
    for given, each in zip(ids, listed, strict=True):
        words = [given, each.method.lower(), *re.findall(r"[^\W_]+", each.path)]
        is_unique = given and counts[python_name(given)] == 1
        wanted.append(given if is_unique else "_".join(filter(None, words)))
    counts = Counter(map(python_name, wanted))
    names = []
    for name, given, each in zip(wanted, ids, listed, strict=True):
        if len(name) > MOST_NAME or (counts[python_name(name)] > 1 and name != given):
            digest = hashlib.sha256(f"{each.method} {each.path}".encode()).hexdigest()
            name = f"{name[:MOST_NAME]}_{digest[:8]}"
        names.append(name)
    return names


class _Builder:
    def __init__(self, spec: JsonObject, address: ApiAddress) -> None:
        self._spec = spec
        self._address = address
        self._base_url = address.base_url(spec)
        self._routes = Routes()
        self._is_swagger = "openapi" not in spec
        self._requests = SchemaWriter(spec, of_requests=True)
        self._replies = SchemaWriter(spec, of_requests=False)

    def tool(self, name: str, listed: _Listed) -> ApiOperation:
        method, operation = listed.method, resolved(self._spec, listed.operation)
        if method in ("TRACE", "CONNECT") or not re.fullmatch("[A-Z-]+", method):
            raise SpecError("runwright never sends that method")
        path = template_of(listed.path)
        self._routes.add(method, path, name)
        servers = as_list(operation.get("servers") or listed.path_item.get("servers"))
        base_url = self._address.moved(self._spec, servers) if servers else None
        arguments = self._arguments(listed, operation)
        accept, reply = self._reply(operation)
        gives_file = method != "HEAD" and is_file(reply) and "json" not in accept
        words = _joined(operation, "summary", "description")
        words = f"Deprecated. {words}" if operation.get("deprecated") is True else words
        is_confirmed = policy.matches(self._address.confirm_tools, self._address.name, name)
        return ApiOperation(
            name=name,
            description=f"{words}\n\n{method} {listed.path[:MOST_TEXT]}".strip(),
            input_schema=arguments.schema,
            output_schema=DOWNLOAD if gives_file else self._output_schema(method, accept, reply),
            read_only=method in ("GET", "HEAD") and not is_confirmed,
            tags=tuple(each for each in as_list(operation.get("tags")) if isinstance(each, str)),
            method=method,
            base_url=base_url or self._base_url,
            path=path,
            places=arguments.places,
            body=arguments.body,
            accept=accept,
            gives_file=gives_file,
            entry_names=self._address.entry_names,
            routes=self._routes,
        )

    def _arguments(self, listed: _Listed, operation: JsonObject) -> ArgumentList:
        given = [
            *as_list(listed.path_item.get("parameters")),
            *as_list(operation.get("parameters")),
        ]
        self._requests.count(len(given))
        by_place = {}
        for each in (resolved(self._spec, node) for node in given):
            name, location = each.get("name"), str(each.get("in"))
            if location != "body" and not (isinstance(name, str) and name):
                raise SpecError("one of its parameters has no name")
            style = swagger_style(each) if self._is_swagger else {}
            key = str(name).lower() if location == "header" else str(name)
            by_place[location, key] = each | style | {"in": location}
        parameters = [*by_place.values()]
        arguments = ArgumentList(self._requests, self._address.entry_names)
        arguments.add_parameters(
            listed.path.partition("#")[0],
            [p for p in parameters if p["in"] not in ("body", "formData")],
        )
        body = operation.get("requestBody")
        if body := body or from_swagger(parameters, self._media_types(operation, "consumes")):
            arguments.add_body(listed.method, resolved(self._spec, body))
        return arguments

    def _reply(self, operation: JsonObject) -> tuple[str, JsonObject]:
        """Returns the media types to ask for, and the schema of a reply that succeeds."""
        responses = as_object(operation.get("responses"))
        code = min((each for each in responses if each.startswith("2")), default="default")
        try:
            response = resolved(self._spec, responses.get(code))
        except SpecError:
            return "*/*", {}
        content = as_object(response.get("content"))
        if self._is_swagger and "schema" in response:
            content = dict.fromkeys(self._media_types(operation, "produces") or ["*/*"], response)
        usable = [each for each in content if each.isascii() and each.isprintable()]
        if not usable or (code == "default" and len(responses) > 1):  # That one is for errors.
            return "*/*", {}
        as_json = sorted(filter(JSON_TYPE.fullmatch, usable), key=lambda each: "+" in each)[:1]
        merged = self._replies.merged(as_object(content[(as_json or usable)[0]]).get("schema"))
        return "*/*" if merged.get("type") == "file" else ", ".join(as_json or usable), merged

    def _output_schema(self, method: str, accept: str, reply: JsonObject) -> JsonObject | None:
        is_json = accept == "*/*" or JSON_TYPE.fullmatch(accept)
        return self._replies.of(reply) or None if is_json and method != "HEAD" else None

    def _media_types(self, operation: JsonObject, key: str) -> list[str]:
        return [*map(str, as_list(operation.get(key, self._spec.get(key))))]


def _joined(node: JsonObject, *keys: str) -> str:
    """Joins a title and a description, unless the second repeats the first."""
    first, second = (str(node.get(key) or "")[:MOST_TEXT].strip() for key in keys)
    return second if second.startswith(first) else f"{first.rstrip('.')}. {second}".strip()
