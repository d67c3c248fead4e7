"""Converts a cell's output to Jupyter's list of outputs, and back."""

import re

from runwright.json_values import JsonObject
from runwright.notebooks.model import CellOutput, Display, RaisedError
from runwright.notebooks.outputs import checked_display, in_order
from runwright.notebooks.terminal import as_on_a_terminal

PAGER = {"runwright": "pager"}
"""The metadata that our kernel gives to `name?` help, which Jupyter doesn't save."""
# A syntax error's traceback has no heading.
TRACEBACK_START = re.compile(
    r'(  \+ Exception Group )?Traceback \(most recent call last\):|^  File "', re.M
)


def from_jupyter(outputs: list[JsonObject], execution_count: int | None) -> CellOutput | None:
    if not outputs and execution_count is None:
        return None
    stdout, stderr, displays, error = [], [], [], None
    printed = 0
    for output in outputs:
        kind = output["output_type"]
        if kind == "stream" and output["name"] == "stdout":
            stdout.append(output["text"])
            printed += len(output["text"])
        elif kind == "stream":
            stderr.append(output["text"])
        elif kind == "error":
            error = RaisedError(name=output["ename"], message=output["evalue"])
            stderr += [as_on_a_terminal(line) + "\n" for line in output["traceback"]]
        elif kind in ("execute_result", "display_data"):
            is_value = kind == "execute_result"
            offsets = {"stdout_offset": printed, "stderr_offset": sum(map(len, stderr))}
            shown = Display(data=output["data"], is_value=is_value, **offsets)
            displays.append(checked_display(shown))
    return CellOutput(
        stdout="".join(stdout),
        stderr="".join(stderr),
        exit_code=1 if error else 0,
        displays=displays,
        error=error,
        execution_count=execution_count,
        jupyter=outputs,
    )


def to_jupyter(output: CellOutput) -> list[JsonObject]:
    if output.jupyter is not None:
        return output.jupyter
    displays = [shown for shown in output.displays if shown.metadata != PAGER]
    output = output.model_copy(update={"displays": displays})
    if output.error is None or output.error.name == "UsageError":  # IPython only prints that one.
        return _before_error(output)
    start = _traceback_start(output)
    error = {"ename": output.error.name, "evalue": output.error.message}
    lines = output.stderr[start:].removesuffix("\n").split("\n")
    # Some displays follow the traceback, such as a figure that the failed cell had begun.
    later = [shown for shown in displays if shown.stderr_offset > start]
    earlier = {"stderr": output.stderr[:start], "displays": displays[: len(displays) - len(later)]}
    return [
        *_before_error(output.model_copy(update=earlier)),
        {"output_type": "error", **error, "traceback": lines},
        *(_rich(shown, output) for shown in later),
    ]


def _before_error(output: CellOutput) -> list[JsonObject]:
    return [
        {"output_type": "stream", "name": part[0], "text": part[1]}
        if isinstance(part, tuple)
        else _rich(part, output)
        for part in in_order(output)
    ]


def _rich(shown: Display, output: CellOutput) -> JsonObject:
    rich: JsonObject = {
        "output_type": "display_data",
        "data": shown.data,
        "metadata": shown.metadata,
    }
    if shown.is_value:
        rich |= {"output_type": "execute_result", "execution_count": output.execution_count}
    return rich


def _traceback_start(output: CellOutput) -> int:
    found = TRACEBACK_START.search(output.stderr)
    return found.start() if found else 0
