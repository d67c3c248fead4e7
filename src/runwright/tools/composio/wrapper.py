"""Wrappers: plain functions that turn friendly arguments into the payload of a Composio tool."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pydantic import TypeAdapter

from runwright.json_values import JsonObject
from runwright.tools import providers
from runwright.tools.source import Tool

BuildPayload = Callable[..., JsonObject | tuple[str, JsonObject]]


@dataclass(frozen=True)
class Wrapper:
    slug: str
    build: BuildPayload
    read_only: bool
    examples: Sequence[JsonObject]

    def tool(self) -> Tool:
        schema = TypeAdapter[object](cast(Any, self.build)).json_schema()
        description = inspect.getdoc(self.build) or ""
        return Tool(self.build.__name__, description, schema, read_only=self.read_only)

    def request(self, arguments: JsonObject) -> tuple[str, JsonObject]:
        """Returns Composio's slug and payload for a call."""
        slug, built = self._built(arguments)
        return slug, {name: value for name, value in built.items() if value is not None}

    def compare(self, schemas: Mapping[str, JsonObject]) -> "SchemaCheck":
        """Checks the examples against Composio's input schemas, which are keyed by slug."""
        from jsonschema import Draft202012Validator

        refused: list[str] = []
        unlisted: list[str] = []
        for example in self.examples:
            slug, payload = self.request(example)
            if slug not in schemas:
                refused.append(f"there is no tool {slug}")
                continue
            listed = schemas[slug].get("properties", {})
            refused += (f"{slug} has no field {name}" for name in payload if name not in listed)
            errors = Draft202012Validator(schemas[slug]).iter_errors(payload)
            refused += (": ".join([slug, *map(str, each.path), each.message]) for each in errors)
            unlisted += (name for name in self._built(example)[1] if name not in listed)
        return SchemaCheck(
            self.build.__name__, [*dict.fromkeys(refused)], [*dict.fromkeys(unlisted)]
        )

    def _built(self, arguments: JsonObject) -> tuple[str, JsonObject]:
        built = self.build(**arguments)
        return built if isinstance(built, tuple) else (self.slug, built)


@dataclass(frozen=True)
class SchemaCheck:
    wrapper: str
    problems: list[str]
    """Why Composio would refuse an example."""
    unlisted_fields: list[str]
    """The fields that the wrapper can send and Composio doesn't list."""


def wraps(
    slug: str,
    *,
    read_only: bool = False,
    examples: Sequence[JsonObject] = (),
) -> Callable[[BuildPayload], Wrapper]:
    """Makes a function a wrapper. Its name, signature and docstring become the tool's.

    It returns the payload, or another slug and the payload. What it sets to None is left out. It
    raises `InvalidInput` to refuse a call. `doctor --live` checks the `examples` of its arguments.
    """
    return lambda build: Wrapper(slug, build, read_only, examples)


def wrapped_providers() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(providers.__path__)]


@functools.lru_cache(256)
def wrappers_of(provider: str) -> list[Wrapper]:
    if provider not in wrapped_providers():
        return []
    module = importlib.import_module(f"{providers.__name__}.{provider}")
    return [value for value in vars(module).values() if isinstance(value, Wrapper)]


def as_sent(server: str, tool: str, arguments: JsonObject) -> tuple[str, JsonObject]:
    """Returns a call's canonical slug and payload, so that equal calls can be recognized.

    The same mail can be sent by wrapper or by slug, with its defaults written out or left out.
    """
    for wrapper in wrappers_of(server):
        # The arguments may be for an MCP server that has a provider's name.
        with contextlib.suppress(TypeError, AttributeError, ValueError):
            given = {name: value for name, value in arguments.items() if value is not None}
            if tool == wrapper.build.__name__:
                tool, given = wrapper.request(given)
            elif tool != wrapper.slug:
                continue
            return tool, {name: value for name, value in given.items() if value}
    return tool, arguments
