"""Answers a guest's requests from its broker."""

import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from runwright.errors import InvalidInput, NotFound, RunwrightError, Unavailable, describe_problems
from runwright.json_values import JsonObject
from runwright.sandbox.broker import Broker, ItemStore, ToolCatalog
from runwright.work import WorkContext, current_part

T = TypeVar("T")

LONGEST_KEY = 100

logger = logging.getLogger(__name__)

_TEXT = TypeAdapter(str)
_NUMBER = TypeAdapter(int)
_OBJECT = TypeAdapter(JsonObject)
_NAMES = TypeAdapter(list[str])


class RequestHandler:
    """Serves one execution's requests. Each `_on_` method is a request that a guest can make."""

    def __init__(self, broker: Broker, check_limits: Callable[[], Awaitable[None]]) -> None:
        self.tool_calls = 0
        self.installing = False
        self._broker = broker
        self._check_limits = check_limits

    def revoke(self) -> None:
        """Refuses all further tools, requests, runs and installs, for code that is being ended."""
        self._broker = Broker(self._broker.user)

    async def answer(self, request: JsonObject) -> JsonObject:
        try:
            handler = getattr(self, f"_on_{_field(request, 'method', _TEXT)}", None)
            if handler is None:
                raise InvalidInput("The host has no such method.")
            with self._place_of(request):
                return {"result": await handler(request)}
        except RunwrightError as error:
            return {"error": str(error)}
        except Exception:
            logger.exception("A guest's request failed")
            return {"error": "runwright failed to serve this call. Its log has the cause."}

    def _place_of(self, request: JsonObject) -> contextlib.AbstractContextManager[object]:
        """Assigns a request to the item and the call of `once` around the code that makes it."""
        items, part = self._broker.items, current_part()
        if items and "item_depth" in request:
            items.begin_call(depth := _field(request, "item_depth", _NUMBER))
            part = items.part(depth)
        if request.get("once"):
            part += ascii(_field(request, "once", _TEXT)[-LONGEST_KEY:])
        if self._broker.memory is None:
            return contextlib.nullcontext()
        return WorkContext(part=lambda: part).entered()

    async def _on_call_tool(self, request: JsonObject) -> JsonObject:
        server, tool = _field(request, "server", _TEXT), _field(request, "tool", _TEXT)
        arguments = _field(request, "arguments", _OBJECT)
        self.tool_calls += 1
        return dict(await self._broker.call_tool(server, tool, arguments))

    async def _on_only_reads(self, request: JsonObject) -> bool:
        server, tool = _field(request, "server", _TEXT), _field(request, "tool", _TEXT)
        tools = self._broker.tools
        return tools is not None and await tools.only_reads(server, tool)

    async def _on_fetch(self, request: JsonObject) -> JsonObject:
        fetch = _offered(self._broker.fetch, "HTTP requests")
        return await fetch(self._broker, _field(request, "order", _OBJECT))

    async def _on_notify(self, request: JsonObject) -> None:
        notify = _offered(self._broker.notify, "Notifications")
        await notify(self._broker, _field(request, "text", _TEXT))

    async def _on_file_change(self, request: JsonObject) -> None:
        note = _offered(self._broker.note_file_change, "Replays")
        await note(_field(request, "path", _TEXT))

    async def _on_module_names(self, request: JsonObject) -> list[str]:
        return await self._broker.tools.module_names() if self._broker.tools else []

    async def _on_module_prelude(self, request: JsonObject) -> str:
        return await self._tools().module_prelude(_field(request, "module", _TEXT))

    async def _on_function_names(self, request: JsonObject) -> list[str]:
        return await self._tools().function_names(_field(request, "module", _TEXT))

    async def _on_function_source(self, request: JsonObject) -> str:
        module, name = _field(request, "module", _TEXT), _field(request, "name", _TEXT)
        return await self._tools().function_source(module, name, fresh=bool(request.get("fresh")))

    async def _on_call_function(self, request: JsonObject) -> JsonObject:
        module, name = _field(request, "server", _TEXT), _field(request, "tool", _TEXT)
        call = await self._tools().bind(module, name, _field(request, "arguments", _OBJECT))
        self.tool_calls += 1
        return dict(await self._broker.call_tool(*call))

    def _tools(self) -> ToolCatalog:
        return _offered(self._broker.tools, "Tools")

    async def _on_spawn(self, request: JsonObject) -> str:
        spawn = _offered(self._broker.spawn, "Runs")
        return await spawn(_field(request, "task", _TEXT), _field(request, "options", _OBJECT))

    async def _on_recall(self, request: JsonObject) -> JsonObject:
        name, memory = _field(request, "name", _TEXT), self._broker.memory
        return await memory.recall(name) if memory else {}

    async def _on_keep(self, request: JsonObject) -> None:
        memory = _offered(self._broker.memory, "Replays")
        await memory.keep(_field(request, "key", _TEXT), request.get("value"))

    async def _on_unhandled_items(self, request: JsonObject) -> list[bool]:
        keys = _field(request, "keys", _NAMES)
        return await self._items().unhandled(_field(request, "handler", _TEXT), keys)

    async def _on_begin_item(self, request: JsonObject) -> JsonObject:
        key = _field(request, "key", _TEXT)
        return await self._items().begin_item(_field(request, "handler", _TEXT), key)

    async def _on_end_item(self, request: JsonObject) -> None:
        changed, removed = _field(request, "changed", _OBJECT), _field(request, "removed", _NAMES)
        ending = {"changed": changed, "removed": removed, "result": request.get("result")}
        await self._items().end_item(ending)

    async def _on_fail_item(self, request: JsonObject) -> None:
        await self._items().fail_item(_field(request, "error", _TEXT))

    def _items(self) -> ItemStore:
        if self._broker.items is None:
            raise Unavailable("To use each, a tool's own file needs `from sandbox_py import each`.")
        return self._broker.items

    async def _on_output_keys(self, request: JsonObject) -> list[str]:
        return list(self._broker.outputs)

    async def _on_output(self, request: JsonObject) -> object:
        key = _field(request, "key", _TEXT)
        if key not in self._broker.outputs:
            raise NotFound("There is no such output. See list(outputs).")
        return self._broker.outputs[key]

    async def _on_install(self, request: JsonObject) -> str:
        install = _offered(self._broker.install, "Installs")
        self.installing = True
        try:
            return await install(_field(request, "packages", _NAMES))
        finally:
            self.installing = False

    async def _on_catch_up(self, request: JsonObject) -> None:
        """Does nothing: the reply tells the guest that its earlier messages were read."""

    async def _on_check_limits(self, request: JsonObject) -> None:
        await self._check_limits()


def _field(request: JsonObject, name: str, shape: TypeAdapter[T]) -> T:
    try:
        return shape.validate_python(request.get(name))
    except ValidationError as error:
        raise InvalidInput(f"Bad `{name}`: {describe_problems(error)}.") from None


def _offered(member: T | None, what: str) -> T:
    if member is None:
        raise Unavailable(f"{what} are not offered to this code.")
    return member
