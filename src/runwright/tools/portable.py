"""Rewrites a tool's input schema in the part of JSON Schema that the usual MCP hosts accept.

One schema that a host or its model's API rejects can fail every request of a chat. The rewritten
schema allows all that the original does, and calls are still checked against the original.
"""

import re
from typing import Any

from runwright.json_values import JsonObject

# Anthropic's API refuses a tool that has a parameter with any other name.
PARAMETER_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
# Patterns with lookarounds, flags, named groups or anchors that are special to Python or Rust.
UNPORTABLE_PATTERN = re.compile(r"\(\?[^:]|\\[AZzpP1-9]")
NOTES = ("description", "default", "examples")
KEPT = (
    *NOTES,
    *("type", "format", "enum", "pattern", "required"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
MOST_REFERENCES = 200
"""References can make a small schema stand for a huge one, so only this many are written out."""


def for_hosts(schema: JsonObject) -> JsonObject:
    """Rewrites a schema without references or tuples, and with `items` for every list."""
    listed = simplified(schema)
    properties = listed.setdefault("properties", {})
    if odd := [name for name in properties if not PARAMETER_NAME.fullmatch(name)]:
        described = {name: properties.pop(name) for name in odd}
        required = listed.pop("required", [])
        listed["required"] = [name for name in required if name in properties]
        needed = [name for name in required if name in described]
        listed["additionalProperties"] = True
        listed["description"] = f"It also takes {described}, and requires {needed} of these."
    return listed | {"type": "object"}


def simplified(schema: JsonObject) -> JsonObject:
    """Rewrites a schema as `for_hosts` does, but keeps parameters with unusual names."""
    return _Simplifier(schema.get("$defs", {})).of(schema, ())


class _Simplifier:
    def __init__(self, definitions: JsonObject) -> None:
        self._definitions = definitions
        self._references = 0

    def of(self, node: Any, inside: tuple[str, ...]) -> JsonObject:
        """Rewrites one node. `inside` names the definitions that are being expanded around it."""
        if not isinstance(node, dict):
            return {}
        if "$ref" in node:
            return self._referenced(dict(node), inside)
        if len(node.get("allOf", ())) == 1:
            return self.of(node["allOf"][0] | node | {"allOf": []}, inside)
        result = {key: value for key, value in node.items() if key in KEPT}
        if UNPORTABLE_PATTERN.search(result.get("pattern", "")):
            del result["pattern"]
        if "const" in node:
            result["enum"] = [node["const"]]
        if options := node.get("anyOf") or node.get("oneOf"):
            result["anyOf"] = [self.of(each, inside) for each in options]
        elif isinstance(result.get("type"), list):
            bare = {key: node[key] for key in node if key not in NOTES}
            options = [self.of(bare | {"type": name}, inside) for name in node["type"]]
            return {key: node[key] for key in NOTES if key in node} | {"anyOf": options}
        if "properties" in node:
            fields = node["properties"].items()
            result["properties"] = {name: self.of(each, inside) for name, each in fields}
        if "additionalProperties" in node and "patternProperties" not in node:
            rest = node["additionalProperties"]
            result["additionalProperties"] = rest is not False and (self.of(rest, inside) or True)
        if result.get("type") == "array":
            result |= self._items(node, inside)
        return result

    def _referenced(self, node: JsonObject, inside: tuple[str, ...]) -> JsonObject:
        name = node.pop("$ref").rpartition("/")[2]
        target = self._definitions.get(name, {})
        self._references += 1
        if name in inside or self._references > MOST_REFERENCES:
            target = {"type": target["type"]} if "type" in target else {}
        return self.of(target | node, (*inside, name))

    def _items(self, node: JsonObject, inside: tuple[str, ...]) -> JsonObject:
        """A tuple becomes a list of any of its types, with their order in its description."""
        places = [self.of(each, inside) for each in node.get("prefixItems", ())]
        if not places:
            return {"items": self.of(node.get("items"), inside)}
        is_closed = node.get("items") is False or node.get("maxItems") == len(places)
        every = places if is_closed else [*places, self.of(node.get("items"), inside)]
        kinds = [each for at, each in enumerate(every) if each not in every[:at]]
        if len(kinds) == 1:
            return {"items": kinds[0]}
        order = ", ".join(str(each.get("format") or each.get("type", "any")) for each in places)
        description = f"{node.get('description', '')} In order: {order}.".strip()
        return {"items": {"anyOf": kinds} if all(kinds) else {}, "description": description}
