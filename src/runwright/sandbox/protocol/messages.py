"""The messages that a guest may send. A guest that sends anything else is killed."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter
from pydantic_core import from_json

from runwright.json_values import FrozenModel
from runwright.sandbox.results import RaisedError


class Ready(FrozenModel):
    type: Literal["ready"]


class Shown(FrozenModel):
    type: Literal["display"]
    data: dict[str, Any]
    is_value: bool
    metadata: dict[str, Any] = Field(default_factory=dict)
    display_id: str | None = None
    is_update: bool = False


class Cleared(FrozenModel):
    type: Literal["clear"]
    wait: bool


class Widget(FrozenModel):
    type: Literal["widget"]
    id: str
    model: dict[str, Any]


class BrokerCall(FrozenModel):
    """A request to the broker. A bad one is the user's mistake, and gets an error as its reply."""

    type: Literal["call"]
    id: int = Field(ge=0, lt=2**53)
    request: dict[str, Any]


class Finished(FrozenModel):
    type: Literal["done"]
    token: str
    """The order's token. Without it, a stray line on the pipe could pass for a success."""
    exit_code: int = Field(ge=0, le=255)
    result: Any = None
    report: str | None = None
    error: RaisedError | None = None
    exited: bool = False
    notice: str | None = Field(None, max_length=1000)


Message = Ready | Shown | Cleared | Widget | BrokerCall | Finished
_MESSAGE = TypeAdapter[Message](
    Annotated[Message, Field(discriminator="type")], config=ConfigDict(defer_build=True)
)


def parse_message(line: bytearray) -> Message:
    """Parses one line. Raises `ValueError` if it is no message, or is nested over 200 deep."""
    return _MESSAGE.validate_python(from_json(line, allow_inf_nan=False))
