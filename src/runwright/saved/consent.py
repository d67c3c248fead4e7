"""Saving and scheduling are writes, so when a model asks for them they pass the gate."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel

from runwright.errors import RunwrightError
from runwright.sandbox.broker import Broker
from runwright.tools.calls import CallRequest
from runwright.tools.results import ToolResult
from runwright.tools.source import JsonObject, Reply

SERVER = "runwright"

Result = TypeVar("Result", bound=BaseModel)


async def through_gate(
    broker: Broker,
    action: str,
    shown: JsonObject,
    work: Callable[[], Awaitable[Result]],
    result_type: type[Result],
) -> Result:
    """`shown` is what a person is asked about, if one is. A denial raises."""
    call = CallRequest(SERVER, action, shown, is_permitted=True)
    failures: list[RunwrightError] = []

    async def send() -> ToolResult:
        try:
            return call.answered(Reply((await work()).model_dump(mode="json")))
        except RunwrightError as error:
            failures.append(error)
            return call.answered(Reply(error=str(error)))

    tools: Any = broker.tools
    result = await tools.pass_gate(call, send)
    if not result["successful"]:
        raise failures[0] if failures else RunwrightError(result["error"])
    return result_type.model_validate(result["data"])
