"""The five functions that the model is offered, and the reading of its replies."""

import inspect
import textwrap
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import from_json

from runwright.errors import describe_problems
from runwright.models.chat import Reply, ToolCall
from runwright.planner.records import Step, StepType
from runwright.planner.samples import fitted, one_line
from runwright.runs.fenced import take_code

TITLE_WIDTH = 120
LABEL_WIDTH = 80
PROBLEM_BYTES = 600


def _as_object(value: Any) -> Any:
    """Models often send an object as text, or none at all."""
    return (
        from_json(value, allow_inf_nan=False) if value and isinstance(value, str) else value or {}
    )


def _as_code(code: str) -> str:
    code = take_code(code) if code.lstrip().startswith("```") else code
    return textwrap.dedent(code.replace("\r\n", "\n").replace("\r", "\n"))


Text = Annotated[str, Field(pattern=r"\S")]
Name = Annotated[Text, Field(max_length=200)]


class Function(BaseModel):
    """Its docstring goes to the model."""

    type: ClassVar[StepType]
    title: ClassVar[str]
    """A format for the arguments."""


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
    arguments: Annotated[dict[str, Any], BeforeValidator(_as_object)] = {}


class RunCode(Function):
    """Run the body of an async Python function. `label` names what it returns."""

    type = "sandbox"
    title = "Run code: {label}"
    code: Annotated[Text, AfterValidator(_as_code)]
    label: Annotated[
        str, BeforeValidator(lambda label: one_line(str(label or ""), LABEL_WIDTH) or "result")
    ] = "result"


class Finish(Function):
    """End the task as done. The summary is all that the user reads, so put the answer in it."""

    type = "finish"
    title = "Finish"
    summary: Text


class Fail(Function):
    """End the task as not done. Say why, and what the user can do about it."""

    type = "fail"
    title = "Give up"
    reason: Text


FUNCTIONS: dict[str, type[Function]] = {
    "search_tools": SearchTools,
    "call_tool": CallTool,
    "run_code": RunCode,
    "finish": Finish,
    "fail": Fail,
}
CHOICE = f"Call one of the functions {', '.join(FUNCTIONS)}."


def _definition(name: str, function: type[Function]) -> dict[str, Any]:
    """Plain types only: some providers refuse other keywords, or build a grammar from them."""
    schema = function.model_json_schema()
    parameters = {
        "type": "object",
        "properties": {key: {"type": each["type"]} for key, each in schema["properties"].items()},
        "required": schema["required"],
    }
    described = {"name": name, "description": inspect.getdoc(function), "parameters": parameters}
    return {"type": "function", "function": described}


DEFINITIONS = [_definition(name, function) for name, function in FUNCTIONS.items()]


def steps_of(reply: Reply, number: int, most_calls: int) -> list[Step]:
    """A step for each call. What can't be carried out becomes an invalid step, with the fix."""
    if not reply.tool_calls:
        parts = [_invalid(f"That reply called no function. {CHOICE} To answer, call finish.")]
    elif len(reply.tool_calls) > most_calls:
        parts = [_invalid(f"Nothing was run: a reply may make at most {most_calls} calls.")]
    else:
        parts = [_read(call, reply.cut_off) for call in reply.tool_calls]
    return [
        Step(
            id=f"step-{number}-{index + 1}" if index else f"step-{number}",
            number=number,
            model=reply.model,
            reasoning="" if index else reply.text,
            **part,
        )
        for index, part in enumerate(parts)
    ]


def _read(call: ToolCall, cut_off: bool) -> dict[str, Any]:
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


def _invalid(correction: str) -> dict[str, Any]:
    return {"type": "invalid", "title": "Invalid reply", "error": correction}
