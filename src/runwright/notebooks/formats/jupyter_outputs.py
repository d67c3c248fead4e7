"""A cell's output as Jupyter's list of outputs, and back."""

import re
from typing import Any

from runwright.notebooks.model import CellOutput, RaisedError
from runwright.notebooks.outputs import checked_display
from runwright.sandbox.results import Display

Json = dict[str, Any]

COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
TRACEBACK_START = "Traceback (most recent call last):"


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
            displays.append(checked_display(Display(output["data"], is_value, printed)))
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
    outputs: list[Json] = []
    printed = 0
    for shown in output.displays:
        outputs += _stream("stdout", output.stdout[printed : shown.stdout_offset])
        printed = max(printed, shown.stdout_offset)
        rich: Json = {"output_type": "display_data", "data": shown.data, "metadata": {}}
        if shown.is_value:
            rich |= {"output_type": "execute_result", "execution_count": output.execution_count}
        outputs.append(rich)
    outputs += _stream("stdout", output.stdout[printed:])
    if output.error is None:
        return outputs + _stream("stderr", output.stderr)
    start = max(output.stderr.find(TRACEBACK_START), 0)
    error = {
        "output_type": "error",
        "ename": output.error.name,
        "evalue": output.error.message,
        "traceback": output.stderr[start:].removesuffix("\n").split("\n"),
    }
    return [*outputs, *_stream("stderr", output.stderr[:start]), error]


def _stream(name: str, text: str) -> list[Json]:
    return [{"output_type": "stream", "name": name, "text": text}] if text else []
