"""Defines the functions that the model is offered, and turns its replies into steps."""

import functools
import inspect
import json
import textwrap
from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import from_json

from runwright.errors import describe_problems
from runwright.json_values import JsonObject
from runwright.models.chat import ModelReply, ToolCall
from runwright.planner import code_protocol
from runwright.planner.budget import Limit
from runwright.planner.records import FROM_CODE, PlannerProtocol, Step, StepType
from runwright.planner.samples import fitted, one_line, to_json
from runwright.runs.answers import take_code
from runwright.unicode import with_lf

TITLE_WIDTH = 120
LABEL_WIDTH = 80
PROBLEM_BYTES = 600


def _as_object(value: Any) -> Any:
    """Parses an object that a model sent as text, and takes a missing one as empty."""
    return (
        from_json(value, allow_inf_nan=False) if value and isinstance(value, str) else value or {}
    )


def _as_code(code: str) -> str:
    code = take_code(code) if code.lstrip().startswith("```") else code
    return textwrap.dedent(with_lf(code))


def _as_words(value: Any) -> Any:
    """Turns an answer that is a number or a list into text."""
    return value if value is None or isinstance(value, str) else to_json(value)


Text = Annotated[str, Field(pattern=r"\S")]
Words = Annotated[Text, BeforeValidator(_as_words)]
Name = Annotated[Text, Field(max_length=200)]


class Function(BaseModel):
    """The arguments of a function. The model reads each subclass's docstring."""

    type: ClassVar[StepType]
    title: ClassVar[str]
    """The step's title, as a format string over the arguments."""


class SearchTools(Function):
    """Find tools by what they do. Gives each one's provider, name and Python signature."""

    type = "search"
    title = "Search: {query}"
    query: str


class CallTool(Function, extra="forbid"):
    """Call one tool that a search has found."""

    type = "tool"
    title = "Call {provider}.{tool}"
    provider: Name
    tool: Name
    arguments: Annotated[JsonObject, BeforeValidator(_as_object)] = {}


class RunCode(Function):
    """Run the body of an async Python function. `label` names what it returns."""

    type = "sandbox"
    title = "Run code: {label}"
    code: Annotated[Text, AfterValidator(_as_code)]
    label: Annotated[
        str, BeforeValidator(lambda label: one_line(str(label or ""), LABEL_WIDTH) or "result")
    ] = "result"


class ReadResult(Function):
    """Read a stored result in pages. `key` is its `stored_as`. Go on from `next_offset`."""

    type = "read"
    title = "Read {key} from {offset}"
    key: Annotated[Text, Field(max_length=1000)]
    offset: Annotated[int, Field(ge=0), BeforeValidator(lambda offset: offset or 0)] = 0


class AskUser(Function):
    """End your turn with a question. Ask only what you can't find out, and must not guess."""

    type = "question"
    title = "Ask the user"
    question: Words


class Finish(Function):
    """End the task as done. The summary is all that the user reads, so put the answer in it."""

    type = "finish"
    title = "Finish"
    summary: Words


class Fail(Function):
    """End the task as not done. Say why, and what the user can do about it."""

    type = "fail"
    title = "Give up"
    reason: Words


FUNCTIONS: dict[str, type[Function]] = {
    "search_tools": SearchTools,
    "call_tool": CallTool,
    "run_code": RunCode,
    "read_result": ReadResult,
    "ask_user": AskUser,
    "finish": Finish,
    "fail": Fail,
}
PARAMETERS = {name: list(function.model_fields) for name, function in FUNCTIONS.items()}
CHOICE = "Call one of the functions that you are offered."
NO_CALL: dict[PlannerProtocol, str] = {
    "tools": f"That reply called no function. {CHOICE} To answer, call finish.",
    "code": "That reply had no code. Write one ```python block. To answer, call finish in it.",
}


@functools.cache
def definitions(*, can_ask: bool) -> list[JsonObject]:
    offered = (each for each in FUNCTIONS.items() if can_ask or each[1] is not AskUser)
    return [_definition(name, function) for name, function in offered]


def _definition(name: str, function: type[Function]) -> JsonObject:
    """Describes a function with plain types only, since some providers refuse other keywords."""
    schema = function.model_json_schema()
    parameters = {
        "type": "object",
        "properties": {key: {"type": each["type"]} for key, each in schema["properties"].items()},
        "required": schema["required"],
    }
    described = {"name": name, "description": inspect.getdoc(function), "parameters": parameters}
    return {"type": "function", "function": described}


def calls_in_text(reply: ModelReply) -> list[ToolCall]:
    """Returns the calls that a model wrote as text, such as `finish("Done.")`."""
    return [_call(*written) for written in code_protocol.written_calls(reply.text, PARAMETERS)]


def calls_in_code(reply: ModelReply, modules: Collection[str]) -> list[ToolCall]:
    """Returns the calls written as text, or else the reply's code as a call of `run_code`."""
    if calls := calls_in_text(reply):
        return calls
    is_half = reply.cut_off and reply.text.count("```") == 1
    if not is_half and (code := code_protocol.fenced_code(reply.text)):
        return [_call("run_code", {"code": code_protocol.as_plan(code, PARAMETERS, modules)})]
    return []


def finish_call(summary: str) -> ToolCall:
    return _call("finish", {"summary": summary})


def steps_of(
    reply: ModelReply,
    calls: Sequence[ToolCall],
    number: int,
    protocol: PlannerProtocol,
    most_calls: int,
) -> list[Step]:
    """Makes a step of each call. A bad call becomes an invalid step, whose error has the fix."""
    if not calls:
        parts = [_invalid(NO_CALL[protocol] + (" It was cut off, so write less." * reply.cut_off))]
    elif len(calls) > most_calls:
        parts = [_invalid(f"Nothing was run: a reply may make at most {most_calls} calls.")]
    else:
        parts = [_read(call, reply.cut_off) for call in calls]
    # Where the calls are in the text, what stands before them is the model's reasoning.
    beside = reply.text.partition("```")[0].strip() if calls != reply.tool_calls else reply.text
    return [
        Step(
            id=f"step-{number}-{index + 1}" if index else f"step-{number}",
            number=number,
            model=reply.model,
            reasoning="" if index else beside,
            **part,
        )
        for index, part in enumerate(parts)
    ]


def steps_from_code(step: Step, returned: Any) -> list[Step]:
    """Returns the step that a block of code asked for at its end, if any."""
    if not (written := code_protocol.next_call(step.command["code"], returned)):
        return []
    part = _read(_call(*written), cut_off=False)
    return [Step(id=step.id + FROM_CODE, number=step.number, model=step.model, **part)]


def report_step(reply: ModelReply, calls: Sequence[ToolCall], number: int, limit: Limit) -> Step:
    """Makes the last step of a task at a limit. It holds the reply's text, and runs no call."""
    commands = [_read(call, reply.cut_off).get("command", {}) for call in calls]
    said = [each.get(name) for each in commands for name in ("summary", "reason", "question")]
    beside = reply.text if calls == reply.tool_calls else ""
    return Step(
        id=f"step-{number}",
        number=number,
        model=reply.model,
        type="report",
        title="Report",
        command={"text": "\n\n".join(filter(None, [beside.strip(), *said]))},
        limit=limit,
    )


def _call(name: str, arguments: Any) -> ToolCall:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(id="", name=name, arguments=text)


def _read(call: ToolCall, cut_off: bool) -> JsonObject:
    """Validates a call, and returns the fields of its step."""
    if (function := FUNCTIONS.get(call.name)) is None:
        name = one_line(call.name, LABEL_WIDTH)
        return _invalid(f"There is no function {name!r}. {CHOICE} Tools go through call_tool.")
    try:
        command = function.model_validate(_as_object(call.arguments)).model_dump()
    except ValidationError as error:
        problem = fitted(describe_problems(error), PROBLEM_BYTES)
    except ValueError as error:
        problem = "the reply was cut off, so write less" if cut_off else f"not JSON: {error}"
    else:
        title = one_line(function.title.format_map(command), TITLE_WIDTH)
        return {"type": function.type, "title": title, "function": call.name, "command": command}
    signature = f"{call.name}({', '.join(function.model_fields)})"
    return _invalid(f"Bad arguments for {signature}: {problem}.")


def _invalid(correction: str) -> JsonObject:
    return {"type": "invalid", "title": "Invalid reply", "error": correction}
