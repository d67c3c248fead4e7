"""Sends a model's request to save or schedule through the gate, like any other write."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import BaseModel

from runwright.errors import RunwrightError
from runwright.gate.effect import Effect, Target
from runwright.gate.results import Reply
from runwright.json_values import JsonObject
from runwright.rights import Rights
from runwright.sandbox.broker import Broker

SERVER = "runwright"

Result = TypeVar("Result", bound=BaseModel)


async def through_gate(
    broker: Broker,
    action: str,
    shown: JsonObject,
    work: Callable[[], Awaitable[Result]],
    result_type: type[Result],
) -> Result:
    """Run `work` once the gate allows it, or raise. A person who is asked sees `shown`."""
    failures: list[RunwrightError] = []

    async def send() -> Reply:
        try:
            return Reply((await work()).model_dump(mode="json"))
        except RunwrightError as error:
            failures.append(error)
            return Reply(error=str(error))

    async def resolve(_effect: Effect, _rights: Rights) -> Target:
        return Target(SERVER, action, shown, send)

    assert broker.gate is not None
    result = await broker.gate(Effect("save", SERVER, action, shown, resolve))
    if not result["successful"]:
        raise failures[0] if failures else RunwrightError(result["error"])
    return result_type.model_validate(result["data"])
