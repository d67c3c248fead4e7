"""Reads a spec from JSON or YAML, and follows the references inside it."""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pydantic_core

from runwright.errors import InvalidInput
from runwright.json_values import JsonObject, as_object
from runwright.unicode import utf8_json

MOST_SPEC_BYTES = 64 * 1024 * 1024
MOST_DEPTH = 200
MOST_ALIAS_GROWTH = 10
"""How many times its own size a YAML file over 100 KB may repeat through its aliases."""
JSON_START = re.compile(rb"\s*\{")
NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)
WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
BOOLEAN_KEYS = (
    *("required", "explode", "allowReserved", "deprecated", "additionalProperties", "nullable"),
    *("x-nullable", "readOnly", "writeOnly", "exclusiveMinimum", "exclusiveMaximum"),
)
OLD_BOOLEANS = {"yes": True, "on": True, "no": False, "off": False}
"""YAML 1.1's booleans, which people still write. Under any other key they are text."""


class SpecError(InvalidInput):
    """A spec, or a part of one, can't be used. The message is a clause with no full stop."""


def parse(data: bytes) -> JsonObject:
    """Parses a spec from UTF-8."""
    spec = _from_json(data) if JSON_START.match(data) else _from_yaml(data)
    version = isinstance(spec, dict) and str(spec.get("openapi") or spec.get("swagger"))
    if not (version and version.startswith(("2", "3"))):
        raise SpecError(
            'it has no "openapi: 3.x" or "swagger: 2.0" at its top. '
            "Name the spec's own JSON or YAML file, and not a page that shows it"
        )
    return dict(spec)


def target_of(spec: JsonObject, reference: str) -> Any:
    """Returns the part of a spec that a `$ref` names. No other file or host is ever read."""
    if not reference.startswith("#"):
        raise SpecError(
            f"{reference[:200]!r} is outside the spec, and is never read. "
            "Bundle the spec into one file"
        )
    node: Any = spec
    try:
        for step in unquote(reference).removeprefix("#/").split("/"):
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        raise SpecError(f"{reference[:200]!r} is not in the spec") from None
    return node


def resolved(spec: JsonObject, node: Any) -> JsonObject:
    """Follows references until it comes to an object, such as a parameter."""
    for _ in range(MOST_DEPTH):
        if not isinstance(node, dict):
            raise SpecError(f"it has {str(node)[:50]!r} where an object belongs")
        if not isinstance(node.get("$ref"), str):
            return node
        beside = {key: value for key, value in node.items() if key != "$ref"}
        node = target_of(spec, node["$ref"])
        node = node | beside if beside and isinstance(node, dict) else node
    raise SpecError("its references go round in a circle")


def _from_json(data: bytes) -> Any:
    with contextlib.suppress(ValueError):
        return pydantic_core.from_json(data)
    try:
        # This parser needs twice the memory, but takes raw line breaks and half an emoji in a text.
        parsed = json.loads(data.decode(errors="replace"), strict=False)
        return pydantic_core.from_json(utf8_json(parsed))
    except json.JSONDecodeError as error:
        raise SpecError(f"it is not valid JSON: {error}. Fix it") from None
    except (ValueError, RecursionError):
        raise SpecError(f"it is nested over {MOST_DEPTH} deep, or has a huge number") from None


def _from_yaml(data: bytes) -> Any:
    """Builds JSON's values from the parser's events, by the rules of YAML 1.2.

    PyYAML's own loader would read `no` as false and a date as an object, and has no limits.
    """
    import yaml

    tree = _YamlTree(min(MOST_SPEC_BYTES, MOST_ALIAS_GROWTH * max(len(data), 100_000)))
    try:
        for event in yaml.parse(data, yaml.CSafeLoader):
            if isinstance(event, yaml.ScalarEvent):
                tree.add_scalar(event.value, event.anchor, is_plain=event.implicit[0])
            elif isinstance(event, yaml.CollectionStartEvent):
                tree.open({} if isinstance(event, yaml.MappingStartEvent) else [], event.anchor)
            elif isinstance(event, yaml.CollectionEndEvent):
                tree.close()
            elif isinstance(event, yaml.AliasEvent):
                tree.add_alias(str(event.anchor))
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise SpecError(f"it is not valid JSON or YAML: {cause}. Fix it") from None
    if len(documents := [each for each in tree.documents if each is not None]) > 1:
        raise SpecError("it has several YAML documents. Keep only the spec in it")
    return documents[0] if documents else None


@dataclass
class _OpenNode:
    value: list[Any] | JsonObject
    anchor: str | None
    size_before: int
    key: str | None = None


class _YamlTree:
    """Collects values, and counts their size as if each alias were written out."""

    def __init__(self, most_size: int) -> None:
        self.documents: list[Any] = []
        self._open = [_OpenNode(self.documents, None, 0)]
        self._anchors: dict[str | None, tuple[Any, int]] = {}
        self._size = 0
        self._most_size = most_size

    def add_scalar(self, text: str, anchor: str | None, *, is_plain: bool) -> None:
        value: Any = text
        parent = self._open[-1]
        if is_plain and (parent.key is not None or isinstance(parent.value, list)):
            value = json.loads(text) if NUMBER.fullmatch(text) else WORDS.get(text, text)
            value = OLD_BOOLEANS.get(text.lower(), value) if parent.key in BOOLEAN_KEYS else value
        self._size += len(text) + 1
        self._anchors[anchor] = value, len(text) + 1
        self._add(value)

    def open(self, empty: list[Any] | JsonObject, anchor: str | None) -> None:
        if len(self._open) > MOST_DEPTH:
            raise SpecError(f"it is nested over {MOST_DEPTH} deep")
        self._open.append(_OpenNode(empty, anchor, self._size))
        self._size += 2

    def close(self) -> None:
        node = self._open.pop()
        self._anchors[node.anchor] = node.value, self._size - node.size_before
        self._add(node.value)

    def add_alias(self, anchor: str) -> None:
        if anchor not in self._anchors:
            raise SpecError(f"its alias *{anchor[:50]} is undefined, or inside itself. Use $ref")
        value, size = self._anchors[anchor]
        self._size += size
        if self._size > self._most_size:
            raise SpecError(f"its aliases stand for over {self._most_size:,} bytes. Use $ref")
        self._add(value)

    def _add(self, value: Any) -> None:
        parent = self._open[-1]
        if isinstance(parent.value, list):
            parent.value.append(value)
        elif parent.key is None:
            parent.key = str(value)
        else:
            merged = value if isinstance(value, list) else [value]
            if parent.key == "<<" and all(isinstance(each, dict) for each in merged):
                for key, item in (pair for each in merged for pair in each.items()):
                    parent.value.setdefault(key, item)
            elif parent.key.startswith("/") and parent.key in parent.value:
                # People write a path twice, once for each of its methods.
                parent.value[parent.key] = as_object(parent.value[parent.key]) | as_object(value)
            else:
                parent.value[parent.key] = value
            parent.key = None
