"""Declares tools, resources and prompts as typed functions. Nothing here knows the protocol.

The client sees a function's name and docstring. The SDK's `MCPServer` isn't used for this: it
ignores unknown arguments, lists longer schemas, and has no tasks.
"""

import inspect
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict

from runwright.app import App

if TYPE_CHECKING:
    from runwright.gate.approvals.records import Approval

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])


class Arguments(BaseModel):
    """The base of a tool's or prompt's arguments. A field's alias is its name on the wire."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, validate_by_name=True, defer_build=True
    )


@dataclass(frozen=True)
class Image:
    """An image in a tool's result. Its `data` is base64."""

    data: str
    mime_type: str = "image/png"


@dataclass
class Call:
    """One request: who sent it, and what goes back to them besides the result."""

    app: App
    user: str
    remote: bool = False
    """The caller came over HTTP, so this machine's files are not theirs."""
    images: list[Image] = field(default_factory=list)
    """The images to send after the result's JSON."""
    progress: Callable[[str], None] = lambda _message: None
    """Reports progress to the caller, without blocking. Keep-alives are sent in any case."""
    site: str = ""
    """The address of the web page, for a remote caller."""
    can_approve: bool = True
    is_task: bool = False
    """The client follows the call as an MCP task, so the tool may take as long as it needs."""
    may_become_task: bool = False
    """The call becomes a task if it lasts. That ends once it has begun to answer."""
    asks_in_result: bool = False
    """The client opens a dialog on a result that asks for one, and then repeats the call."""
    dialog: "Callable[[list[Approval]], Awaitable[bool]] | None" = None
    """Asks the person during the call, and gives whether the approvals were answered."""
    waiting: "list[Approval]" = field(default_factory=list)
    """The approvals that the result lists as waiting for a person."""
    work_id: str = ""
    """The id of the work that goes on after the result is sent."""
    resumed: str | None = None
    """The earlier `work_id`, if this repeats a call after a dialog. The tool must start nothing."""
    followed: Sequence[str] = ()
    """The approval scopes of that earlier work, once the repeat has become a task."""
    started: float = field(default_factory=time.monotonic)

    def check_limit(self) -> None:
        """Refuse more work to a user who has too much.

        A task was checked when it began, and a repeated call starts nothing.
        """
        if not (self.is_task or self.may_become_task) and self.resumed is None:
            self.app.operations.check_limit(self.user)

    @property
    def is_overdue(self) -> bool:
        """Whether the call has lasted longer than `max_wait`.

        A cancellation after that is probably the host's timeout, so it leaves the work running.
        """
        return not self.is_task and time.monotonic() - self.started > self.app.settings.max_wait


@dataclass(frozen=True)
class DeclaredFunction:
    function: Callable[..., Awaitable[Any]]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").split())

    @cached_property
    def arguments_type(self) -> type[BaseModel]:
        """The type of the function's second parameter, or `Arguments` if it has none."""
        names = list(inspect.signature(self.function).parameters)
        return get_type_hints(self.function)[names[1]] if names[1:] else Arguments

    async def run(self, call: Call, arguments: BaseModel) -> Any:
        if self.arguments_type is Arguments:
            return await self.function(call)
        return await self.function(call, arguments)


@dataclass(frozen=True)
class DeclaredTool(DeclaredFunction):
    read_only: bool
    destructive: bool
    idempotent: bool
    open_world: bool
    task: bool
    starts_run: bool

    @property
    def result_type(self) -> Any:
        return get_type_hints(self.function)["return"]


@dataclass(frozen=True)
class DeclaredResource(DeclaredFunction):
    uri: str
    mime_type: str


@dataclass(frozen=True)
class ListedResource:
    """A resource of the caller's, such as a notebook, whose URI matches a declared template."""

    uri: str
    name: str
    mime_type: str = "application/json"


@dataclass
class Toolset:
    instructions: str = ""
    """A few sentences for the client's model on how the tools work together."""
    tools: list[DeclaredTool] = field(default_factory=list)
    resources: list[DeclaredResource] = field(default_factory=list)
    listings: list[Callable[[Call], Awaitable[Sequence[ListedResource]]]] = field(
        default_factory=list
    )
    prompts: list[DeclaredFunction] = field(default_factory=list)

    def tool(
        self,
        *,
        read_only: bool = False,
        destructive: bool = False,
        idempotent: bool = False,
        open_world: bool = False,
        task: bool = False,
        starts_run: bool = False,
    ) -> Callable[[F], F]:
        """Declare `async def name(call: Call, arguments: SomeArguments) -> SomeModel`.

        `task` lets a client run the tool as an MCP task. `starts_run` does too, for a tool whose
        result has a `run_id`. That task lasts as long as the run, and cancelling it cancels the
        run.
        """

        def declare(function: F) -> F:
            hints = (read_only, destructive, idempotent or read_only, open_world)
            self.tools.append(DeclaredTool(function, *hints, task or starts_run, starts_run))
            return function

        return declare

    def resource(self, uri: str, mime_type: str = "application/json") -> Callable[[F], F]:
        """Declare `async def name(call: Call, *variables: str) -> str | SomeModel`.

        A URI with `{variables}` is a template. The function gets their values in order.
        """

        def declare(function: F) -> F:
            self.resources.append(DeclaredResource(function, uri, mime_type))
            return function

        return declare

    def listing(self, function: F) -> F:
        """Declare `async def name(call: Call) -> list[ListedResource]`, for `resources/list`."""
        self.listings.append(function)
        return function

    def prompt(self, function: F) -> F:
        """Declare `async def name(call: Call, arguments: SomeArguments) -> str`."""
        self.prompts.append(DeclaredFunction(function))
        return function
