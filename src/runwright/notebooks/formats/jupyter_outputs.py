"""A cell's output as Jupyter's list of outputs, and back."""

import re
from typing import Any

from runwright.notebooks.model import CellOutput, RaisedError
from runwright.notebooks.outputs import checked_display, in_order
from runwright.sandbox.results import Display

Json = dict[str, Any]

COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# A syntax error's traceback has no heading.
TRACEBACK_START = re.compile(
    r'(  \+ Exception Group )?Traceback \(most recent call last\):|^  File "', re.M
)


def from_jupyter(outputs: list[Json], execution_count: int | None) -> CellOutput | None:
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
            stderr += [COLOUR_CODE.sub("", line) + "\n" for line in output["traceback"]]
        elif kind in ("execute_result", "display_data"):
            is_value = kind == "execute_result"
            displays.append(
                checked_display(Display(output["data"], is_value, printed, sum(map(len, stderr))))
            )
    return CellOutput(
        stdout="".join(stdout),
        stderr="".join(stderr),
        exit_code=1 if error else 0,
        displays=displays,
        error=error,
        execution_count=execution_count,
        jupyter=outputs,
    )


def to_jupyter(output: CellOutput) -> list[Json]:
    if output.jupyter is not None:
        return output.jupyter
    traceback = ""
    if output.error:
        start = _traceback_start(output)
        traceback = output.stderr[start:]
        output = output.model_copy(update={"stderr": output.stderr[:start]})
    outputs: list[Json] = []
    for part in in_order(output):
        if isinstance(part, tuple):
            outputs.append({"output_type": "stream", "name": part[0], "text": part[1]})
            continue
        rich: Json = {"output_type": "display_data", "data": part.data, "metadata": part.metadata}
        if part.is_value:
            rich |= {"output_type": "execute_result", "execution_count": output.execution_count}
        outputs.append(rich)
    if output.error:
        error = {"ename": output.error.name, "evalue": output.error.message}
        lines = traceback.removesuffix("\n").split("\n")
        outputs.append({"output_type": "error", **error, "traceback": lines})
    return outputs


def _traceback_start(output: CellOutput) -> int:
    found = TRACEBACK_START.search(output.stderr)
    return found.start() if found else 0
