"""How a toolset declares its tools, resources and prompts, as typed functions.

A function's name and docstring are what the client sees. Nothing here knows the protocol.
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
    data: str
    """In base64."""
    mime_type: str = "image/png"


@dataclass
class Call:
    """Who is calling, and what goes back to them besides the result."""

    app: App
    user: str
    remote: bool = False
    """The caller came over HTTP, so this machine's files are not theirs."""
    images: list[Image] = field(default_factory=list)
    """Sent after the result's JSON."""
    progress: Callable[[str], None] = lambda _message: None
    """Tells the caller how the work is going. Never blocks. Keep-alives are sent without it."""
    site: str = ""
    """The address of the web page, for a remote caller."""
    can_approve: bool = True
    is_task: bool = False
    """The client follows it as a task, so it need not answer before its work ends."""
    dialog: "Callable[[list[Approval]], Awaitable[bool]] | None" = None
    """Asks the person during the call. False if those approvals go on waiting."""
    waiting: "list[Approval]" = field(default_factory=list)
    """What its result says is waiting for a person."""
    work_id: str = ""
    """Of the work that goes on after its result."""
    resumed: str | None = None
    """That id, if the client repeats the call after a dialog. The tool must start nothing."""
    started: float = field(default_factory=time.monotonic)

    @property
    def is_overdue(self) -> bool:
        """Whether it has lasted longer than `max_wait`. A cancellation is then taken for the
        host's time limit, and leaves the work running."""
        return not self.is_task and time.monotonic() - self.started > self.app.settings.max_wait


@dataclass(frozen=True)
class Declared:
    function: Callable[..., Awaitable[Any]]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        return " ".join((self.function.__doc__ or "").split())

    @cached_property
    def arguments_type(self) -> type[BaseModel]:
        """The type of the parameter after the call, which a function may leave out."""
        names = list(inspect.signature(self.function).parameters)
        return get_type_hints(self.function)[names[1]] if names[1:] else Arguments

    async def run(self, call: Call, arguments: BaseModel) -> Any:
        if self.arguments_type is Arguments:
            return await self.function(call)
        return await self.function(call, arguments)


@dataclass(frozen=True)
class DeclaredTool(Declared):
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
class Resource(Declared):
    uri: str
    mime_type: str


@dataclass(frozen=True)
class Listed:
    """One of the caller's own resources, which a template serves."""

    uri: str
    name: str
    mime_type: str = "application/json"


@dataclass
class Toolset:
    instructions: str = ""
    """A few sentences for the client's model on how the tools work together."""
    tools: list[DeclaredTool] = field(default_factory=list)
    resources: list[Resource] = field(default_factory=list)
    listings: list[Callable[[Call], Awaitable[Sequence[Listed]]]] = field(default_factory=list)
    prompts: list[Declared] = field(default_factory=list)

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

        With `task`, a client may run it as an MCP task. So it may with `starts_run`, for a tool
        whose result has a `run_id`: that task lasts as long as the run, and cancels it.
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
            self.resources.append(Resource(function, uri, mime_type))
            return function

        return declare

    def listing(self, function: F) -> F:
        """Declare `async def name(call: Call) -> list[Listed]`, which adds to `resources/list`."""
        self.listings.append(function)
        return function

    def prompt(self, function: F) -> F:
        """Declare `async def name(call: Call, arguments: SomeArguments) -> str`."""
        self.prompts.append(Declared(function))
        return function
