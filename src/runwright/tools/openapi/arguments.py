"""Makes one flat list of arguments from an operation's parameters and its body's fields."""

import re
from typing import Any, NamedTuple

from runwright.json_values import JsonObject, as_object
from runwright.tools.openapi.document import SpecError
from runwright.tools.openapi.paths import TEMPLATE
from runwright.tools.openapi.requests import FILE, FILE_NOTE, Body, BodyKind, Place
from runwright.tools.openapi.schemas import (
    MOST_DESCRIPTION,
    SchemaWriter,
    choices_of,
    is_file,
    is_open,
    types_of,
)

LOCATIONS = ("path", "query", "header", "cookie")
FORM, MULTIPART = "application/x-www-form-urlencoded", "multipart/form-data"
JSON_TYPE = re.compile(r"[^;]*[/+-]json(-[\d.]+)?\s*(;.*)?", re.IGNORECASE)
TEXT_TYPE = re.compile(r"text/|.*(json|xml\b(?!formats)|yaml|graphql|sql|script|form-url)")
OWN_HEADERS = (
    *("content-length", "content-type", "content-encoding", "transfer-encoding", "accept-encoding"),
    *("host", "connection", "keep-alive", "upgrade", "expect", "te", "proxy-authorization"),
)
"""The headers that describe the message or the connection, which no argument may set."""
COLLECTION_FORMATS = {"ssv": "spaceDelimited", "pipes": "pipeDelimited", "tsv": "tabDelimited"}
KEEPS_SLASHES = ("allowReserved", "x-multi-segment", "x-ms-skip-url-encoding")
"""How specs say that a value may be several parts of a path, besides writing it as `{+name}`."""
MOST_CHOICE_DEPTH = 3
ARGUMENT_PARTS = 5
"""An argument counts as this many parts toward the limit on the size of a spec's schemas."""


class _BodyFields(NamedTuple):
    """The fields of a body. Each has one schema for each of the body's forms that has it."""

    fields: dict[str, list[Any]]
    required: list[str]
    is_open: bool


class ArgumentList:
    """Collects the arguments of one operation."""

    def __init__(self, schemas: SchemaWriter, entry_names: frozenset[tuple[str, str]]) -> None:
        self.places: dict[str, Place] = {}
        self.body: Body | None = None
        self._schemas = schemas
        self._entry_names = entry_names
        self._properties: JsonObject = {}
        self._required: list[str] = []
        self._is_open = False

    @property
    def schema(self) -> JsonObject:
        whole = {"type": "object", "properties": self._properties, "required": self._required}
        return whole | {"additionalProperties": self._is_open}

    def add_parameters(self, path: str, parameters: list[JsonObject]) -> None:
        """Adds those of the path first, in its order, whether or not the spec declares them."""
        in_path = {each["name"].strip("+*"): each for each in parameters if each["in"] == "path"}
        for name, written in {each[1]: each[0] for each in TEMPLATE.finditer(path)}.items():
            declared = in_path.get(name, {"in": "path", "type": "string"})
            has_parts = written != f"{{{name}}}" or True in map(declared.get, KEEPS_SLASHES)
            fixed = {"name": name, "required": True, "allowReserved": has_parts}
            self._add_parameter(declared | fixed)
        for parameter in parameters:
            location, name = parameter["in"], parameter["name"].lower()
            if location not in LOCATIONS:
                raise SpecError(f"its parameter {name[:50]!r} is in {location[:50]!r}")
            is_ours = location == "header" and name in OWN_HEADERS
            if not (location == "path" or is_ours or (location, name) in self._entry_names):
                self._add_parameter(parameter)

    def add_body(self, method: str, request_body: JsonObject) -> None:
        content = as_object(request_body.get("content")) or {"application/json": {}}
        media_type = min(content, key=lambda each: self._rank(each, as_object(content[each])))
        media = as_object(content[media_type])
        merged = self._schemas.merged(media.get("schema"))
        kind, is_required = _kind(media_type, merged), request_body.get("required") is True
        shape = None if kind == "raw" else self._shape(merged)
        if not media_type.isprintable():
            raise SpecError(f"its body has the media type {media_type[:50]!r}")
        if kind == "json" and "*" in media_type:
            media_type = "application/json"
        if not (shape and shape.fields):
            schema = _whole_body(kind, media_type, self._schemas.of(merged))
            note = request_body.get("description") or schema.get("description")
            is_only_type = len(content) == 1 and "*" not in media_type
            place = Place("body", "body", media_type=media_type if is_only_type else None)
            is_empty = bool(shape and not shape.is_open and "properties" in merged)
            self._add(place, _described(schema, note), is_required and not is_empty)
            self.body = Body(kind, media_type, is_required)
            return
        needs = self._add_fields(kind, shape, as_object(media.get("encoding")), is_required)
        # Many services refuse a request with no JSON, though their spec calls the body optional.
        takes_empty = kind == "json" and not needs and method in ("POST", "PUT", "PATCH")
        self.body = Body(kind, media_type, is_required or takes_empty, needs)

    def _add(self, place: Place, schema: JsonObject, is_required: bool) -> str:
        """Adds an argument. If its name is taken, it gets its location as a prefix."""
        self._schemas.count(ARGUMENT_PARTS)
        name = place.name
        while name in self.places:
            name = f"{'body' if place.location == 'field' else place.location}_{name}"
        self.places[name], self._properties[name] = place, schema
        self._required += [name] if is_required else []
        return name

    def _add_parameter(self, parameter: JsonObject) -> None:
        location, name = parameter["in"], parameter["name"]
        media_type, media = next(iter(as_object(parameter.get("content")).items()), ("", None))
        node = as_object(media).get("schema") if media_type else parameter.get("schema", parameter)
        if JSON_TYPE.fullmatch(media_type):
            place = Place(location, name, "json")
        else:
            usual = "form" if location in ("query", "cookie") else "simple"
            place = _styled(location, name, parameter, usual)
        schema = _described(self._schemas.of(node), parameter.get("description"))
        self._add(place, schema, parameter.get("required") is True)

    def _add_fields(
        self, kind: BodyKind, shape: _BodyFields, encodings: JsonObject, is_required: bool
    ) -> tuple[str, ...]:
        """Adds a body's fields, and returns the arguments' names of those that it requires."""
        needs, required = [], set(shape.required)
        for name in sorted(shape.fields, key=lambda name: name not in required):
            nodes = shape.fields[name]
            place, schema = self._field(kind, name, nodes, as_object(encodings.get(name)))
            if name in required and not is_required:
                schema = _described(schema, f"Required. {schema.get('description', '')}".strip())
            argument = self._add(place, schema, is_required and name in required)
            needs += [argument] if name in required else []
        self._is_open = shape.is_open
        return tuple(needs)

    def _field(
        self, kind: BodyKind, name: str, nodes: list[Any], encoding: JsonObject
    ) -> tuple[Place, JsonObject]:
        media_type = str(encoding.get("contentType") or "")
        if kind == "multipart" and (files := self._files(nodes[0])):
            is_one_type = bool(media_type) and not re.search("[*,]", media_type)
            note = f"{self._schemas.of(nodes[0]).get('description', '')} {FILE_NOTE}".strip()
            place = Place("field", name, "file", media_type=media_type if is_one_type else None)
            return place, _described(files, note)
        if encoding.keys() & {"style", "explode", "allowReserved"}:
            place = _styled("field", name, encoding, "form")
        else:
            place = Place("field", name, "json" if JSON_TYPE.fullmatch(media_type) else "")
        first, *others = (self._schemas.of(node) for node in nodes)
        if others := [each for each in others if each != first]:
            return place, _described(self._schemas.of({"anyOf": nodes}), first.get("description"))
        return place, first

    def _files(self, node: Any) -> JsonObject | None:
        """Returns the schema of a file or of a list of files, if a field is either."""
        merged = self._schemas.merged(node)
        for each in [merged, *map(self._schemas.merged, choices_of(merged))]:
            if is_file(self._schemas.merged(each.get("items"))):
                return {"type": "array", "items": FILE}
            if is_file(each):
                return FILE
        return None

    def _shape(self, merged: JsonObject, depth: int = 0) -> _BodyFields | None:
        """Returns the fields of all of a body's forms, or None unless each is an object."""
        if {*types_of(merged)} - {"object", "null"} or depth > MOST_CHOICE_DEPTH:
            return None
        own, required = self._schemas.fields(merged)
        fields = {name: [node] for name, node in own.items()}
        options = [*map(self._schemas.merged, choices_of(merged))]
        self._schemas.count(len(options) + len(own))
        forms = [self._shape(each, depth + 1) for each in options if each.get("type") != "null"]
        if len(shapes := [each for each in forms if each]) < len(forms):
            return None
        for name, nodes in (pair for shape in shapes for pair in shape.fields.items()):
            if name not in own:
                fields.setdefault(name, []).extend(nodes)
        if shapes:
            required += [n for n in shapes[0].required if all(n in s.required for s in shapes)]
        fields |= {name: [{}] for name in required if name not in fields}
        is_free = not (fields or options or "properties" in merged)
        takes_more = is_open(merged) or is_free or any(each.is_open for each in shapes)
        return _BodyFields(
            fields, required, takes_more or (bool(fields) and not own and not shapes)
        )

    def _rank(self, media_type: str, media: JsonObject) -> int:
        """Orders a body's media types: a form that takes files, then JSON, forms and the rest."""
        merged = self._schemas.merged(media.get("schema"))
        kind, fields = _kind(media_type, merged), as_object(merged.get("properties"))
        if kind == "multipart" and any(map(self._files, fields.values())):
            return -2
        is_plain_json = media_type.startswith("application/json") and "patch" not in media_type
        return ("json", "form", "multipart", "raw").index(kind) - is_plain_json


def from_swagger(parameters: list[JsonObject], consumes: list[str]) -> JsonObject | None:
    """Returns the `requestBody` that Swagger's `body` or `formData` parameters stand for."""
    if body := next((each for each in parameters if each["in"] == "body"), None):
        media = {"schema": body.get("schema")}
        return body | {"content": dict.fromkeys(consumes or ["application/json"], media)}
    if not (fields := {each["name"]: each for each in parameters if each["in"] == "formData"}):
        return None
    required = [name for name, each in fields.items() if each.get("required") is True]
    lists = {name: each for name, each in fields.items() if each.get("type") == "array"}
    has_file = any(is_file(as_object(each.get("items")) or each) for each in fields.values())
    media = {
        "schema": {"properties": fields, "required": required},
        "encoding": {name: swagger_style(each) for name, each in lists.items()},
    }
    is_multipart = has_file or (MULTIPART in consumes and FORM not in consumes)
    return {"required": bool(required), "content": {MULTIPART if is_multipart else FORM: media}}


def swagger_style(parameter: JsonObject) -> JsonObject:
    """Returns the `style` and `explode` that a `collectionFormat` stands for."""
    named = str(parameter.get("collectionFormat"))
    return {"style": COLLECTION_FORMATS.get(named), "explode": named == "multi"}


def _styled(location: str, name: str, given: JsonObject, usual: str) -> Place:
    style = str(given.get("style") or usual)
    # Most servers don't decode a cookie, so it keeps all that it can hold.
    allows_reserved = given.get("allowReserved") is True or location == "cookie"
    return Place(
        location, name, style, given.get("explode", style == "form") is True, allows_reserved
    )


def _kind(media_type: str, merged: JsonObject) -> BodyKind:
    name = media_type.lower()
    if JSON_TYPE.fullmatch(name) or (name in ("*/*", "application/*") and not is_file(merged)):
        return "json"
    if is_file(merged) or types_of(merged) not in ([], ["object"]):
        return "raw"
    return "form" if name.startswith(FORM) else "multipart" if name.startswith(MULTIPART) else "raw"


def _whole_body(kind: BodyKind, media_type: str, schema: JsonObject) -> JsonObject:
    if kind != "raw":
        return schema if kind == "json" else schema | {"type": "object"}
    if TEXT_TYPE.match(media_type.lower()):
        return {"anyOf": [{"type": "string"}, FILE], "description": f"It is sent as {media_type}."}
    return FILE | {"description": FILE_NOTE}


def _described(schema: JsonObject, text: object) -> JsonObject:
    is_new = isinstance(text, str) and text and text != schema.get("description")
    return schema | {"description": str(text)[:MOST_DESCRIPTION]} if is_new else schema
