"""Passes a server's questions (MCP elicitation) to the person, as approvals."""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mcp_types import ElicitRequestFormParams, ElicitRequestParams, ElicitResult

from runwright.errors import RunwrightError
from runwright.json_values import JsonObject
from runwright.tools.source import AskPerson
from runwright.work import WorkContext


@dataclass(frozen=True, eq=False)
class _Caller:
    tool: str
    work: WorkContext


_current = contextvars.ContextVar[_Caller | None]("caller", default=None)


class Questions:
    def __init__(self, server: str, ask: AskPerson, redact: Callable[[str], str]) -> None:
        self._server = server
        self._ask = ask
        self._redact = redact
        self._callers: list[_Caller] = []

    @contextlib.contextmanager
    def during(self, tool: str, work: WorkContext) -> Iterator[None]:
        """Registers a call in progress. A question stops the call's clock, and ends with it."""
        self._callers.append(caller := _Caller(tool, work))
        token = _current.set(caller)
        try:
            yield
        finally:
            _current.reset(token)
            self._callers.remove(caller)
            work.end()

    async def answer(self, context: object, params: ElicitRequestParams) -> ElicitResult:
        """Asks the person a server's question, and returns the reply.

        The older protocol doesn't say which call asks, so then all calls in progress wait.
        """
        own = _current.get()
        if not (callers := [own] if own and own in self._callers else list(self._callers)):
            return ElicitResult(action="cancel")
        # Ask in a new task, since the SDK's cancel scope would prevent withdrawing the question.
        asking = asyncio.create_task(
            self._ask_person(callers, params), context=contextvars.Context()
        )
        try:
            return await asyncio.shield(asking)
        finally:
            asking.cancel()

    async def _ask_person(
        self, callers: list[_Caller], params: ElicitRequestParams
    ) -> ElicitResult:
        shown: JsonObject = {"message": self._redact(params.message)}
        schema = None
        if isinstance(params, ElicitRequestFormParams):
            schema = dict(params.requested_schema)
        else:
            shown["url"] = params.url
        tools = " or ".join(dict.fromkeys(each.tool for each in callers))
        work = WorkContext(*dict.fromkeys(scope for each in callers for scope in each.work.scopes))
        with contextlib.ExitStack() as stack:
            for each in callers:
                stack.enter_context(each.work.pinned())
            ends = [stack.enter_context(each.work.waiting()) for each in callers]
            asyncio.gather(*ends).add_done_callback(lambda _: work.end())
            try:
                with work.entered():
                    given = await self._ask(self._server, tools, shown, schema)
            except RunwrightError:  # For example, a limit on approvals was reached.
                return ElicitResult(action="cancel")
        if given.denial:
            return ElicitResult(action="decline" if given.was_declined else "cancel")
        return ElicitResult(action="accept", content=given.edited)
