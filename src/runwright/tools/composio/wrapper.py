"""A wrapper: a plain function from friendly arguments to the payload of one Composio tool."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from pydantic import TypeAdapter

from runwright.tools import providers
from runwright.tools.source import JsonObject, Tool

BuildPayload = Callable[..., JsonObject]


@dataclass(frozen=True)
class Wrapper:
    slug: str
    build: BuildPayload
    read_only: bool

    def tool(self) -> Tool:
        schema = TypeAdapter[object](cast(Any, self.build)).json_schema()
        description = inspect.getdoc(self.build) or ""
        return Tool(self.build.__name__, description, schema, read_only=self.read_only)

    def payload(self, arguments: JsonObject) -> JsonObject:
        built = self.build(**arguments)
        return {name: value for name, value in built.items() if value is not None}


def wraps(slug: str, *, read_only: bool = False) -> Callable[[BuildPayload], Wrapper]:
    """The function's name, signature and docstring become the tool's.

    What it sets to None is left out of the payload. It raises `InvalidInput` to refuse a call.
    """
    return lambda build: Wrapper(slug, build, read_only)


def wrapped_providers() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(providers.__path__)]


def wrappers_of(provider: str) -> list[Wrapper]:
    if provider not in wrapped_providers():
        return []
    module = importlib.import_module(f"{providers.__name__}.{provider}")
    return [value for value in vars(module).values() if isinstance(value, Wrapper)]
