"""Checks, clips and orders cell outputs. Guest code made them, so they are untrusted."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

from runwright.notebooks.model import CellOutput, Display, FileInfo, RaisedError
from runwright.notebooks.terminal import as_on_a_terminal
from runwright.sandbox.output import Output, clip
from runwright.sandbox.results import STOPPED_EXIT_CODE
from runwright.settings.sandbox import SandboxSettings
from runwright.unicode import without_surrogates

JSON_TYPE = re.compile(r"application/(.*\+)?json")
HOW_TO_GET_THE_REST = "cell_output has the rest"
INTERRUPTED = "The cell was interrupted: the process that ran it ended, or lost the database."


def checked_output(output: CellOutput, files: list[FileInfo]) -> CellOutput:
    """Give a cell's output with its files, and without what couldn't be stored or shown."""
    if not (files or output.displays or output.widgets):
        return output
    displays = [checked_display(shown) for shown in output.displays]
    widgets = output.widgets if _reads_back(output.widgets) else {}
    return output.model_copy(update={"files": files, "displays": displays, "widgets": widgets})


def output_so_far(live: Output, cell_version: int, duration_ms: float) -> CellOutput:
    return CellOutput(
        state="running",
        stdout=live.stdout.text(),
        stderr=live.stderr.text(),
        exit_code=None,
        duration_ms=duration_ms,
        displays=[checked_display(shown) for shown in live.displays],
        cell_version=cell_version,
    )


def interrupted(output: CellOutput, why: str = INTERRUPTED) -> CellOutput:
    stderr = f"{output.stderr.rstrip()}\n{why}\n".lstrip()
    ending = {"state": "interrupted", "exit_code": STOPPED_EXIT_CODE, "stderr": stderr}
    return output.model_copy(update=ending)


def readable(output: CellOutput) -> CellOutput:
    """Give the output with its streams as a terminal would show them, or itself if they are."""
    if not any(code in text for text in (output.stdout, output.stderr) for code in "\r\b\x1b"):
        return output
    pieces: dict[str, list[str]] = {"stdout": [], "stderr": []}
    offsets, displays = {"stdout_offset": 0, "stderr_offset": 0}, []
    for part in in_order(output):
        if isinstance(part, Display):
            displays.append(part.model_copy(update=offsets))
        else:
            name, text = part[0], as_on_a_terminal(part[1])
            pieces[name].append(text)
            offsets[f"{name}_offset"] += len(text)
    streams = {name: "".join(texts) for name, texts in pieces.items()}
    return output.model_copy(update={**streams, "displays": displays})


def clipped(output: CellOutput, limit: int) -> CellOutput:
    """Give a `readable` output, with the middle cut out of each text longer than `limit`."""
    output = readable(output)
    texts = [output.stdout, output.stderr, *(shown.text for shown in output.displays)]
    if all(len(text) <= limit for text in texts):
        return output
    displays = [
        shown.model_copy(update={"data": shown.data | {"text/plain": shorten(shown.text, limit)}})
        for shown in output.displays
    ]
    error = output.error and RaisedError(
        name=output.error.name, message=shorten(output.error.message, limit)
    )
    return output.model_copy(
        update={
            "stdout": shorten(output.stdout, limit),
            "stderr": shorten(output.stderr, limit),
            "displays": displays,
            "error": error,
            "truncated": True,
        }
    )


def shorten(text: str, limit: int) -> str:
    return clip(text, limit, HOW_TO_GET_THE_REST)


def output_columns(settings: SandboxSettings, output: CellOutput | None) -> dict[str, Any]:
    """Give an output's database columns. Pages read `brief`, so a huge output doesn't slow them."""
    if output is None:
        return {"brief": None, "whole": None}
    brief = clipped(output, settings.result_output_limit)
    # A running cell is stored again and again, so only its end is kept whole.
    keep_whole = output.state != "running" and (
        brief is not output or output.jupyter or output.widgets
    )
    return {
        "brief": brief.model_dump_json(exclude_defaults=True, exclude={"jupyter", "widgets"}),
        "whole": output.model_dump_json(exclude_defaults=True) if keep_whole else None,
    }


def checked_display(shown: Display) -> Display:
    """Drop the parts of a display that don't match their MIME type."""
    data: dict[str, Any] = {}
    for mime_type, value in shown.data.items():
        if JSON_TYPE.fullmatch(mime_type):
            if _reads_back(value):
                data[without_surrogates(mime_type)] = value
        elif isinstance(value, str):
            data[without_surrogates(mime_type)] = without_surrogates(value)
    return Display(
        data=data,
        is_value=shown.is_value,
        stdout_offset=shown.stdout_offset,
        stderr_offset=shown.stderr_offset,
        metadata=shown.metadata if _reads_back(shown.metadata) else {},
        display_id=shown.display_id and without_surrogates(shown.display_id),
    )


def with_updates(output: CellOutput, updates: list[Display], limit: int) -> CellOutput:
    """Apply a later cell's `update_display` calls to an output's displays."""
    new = {each.display_id: {"data": each.data, "metadata": each.metadata} for each in updates}
    displays = [shown.model_copy(update=new.get(shown.display_id)) for shown in output.displays]
    # One large update for many displays must not get round the limit.
    sizes = itertools.accumulate(len(to_json(shown.data)) for shown in displays)
    if len(displays) > 1 and any(size > limit for size in sizes):
        return output.model_copy(update={"truncated": True})
    return output.model_copy(update={"displays": displays})


def in_order(output: CellOutput) -> Iterator[tuple[str, str] | Display]:
    """Yield the displays, and the `(stream, text)` pieces between them, in the order made."""
    streams, done = {"stdout": output.stdout, "stderr": output.stderr}, {"stdout": 0, "stderr": 0}
    for shown in (*output.displays, None):
        for name, text in streams.items():
            end = getattr(shown, f"{name}_offset") if shown else len(text)
            if piece := text[done[name] : end]:
                done[name] = end
                yield name, piece
        if shown:
            yield shown


def _reads_back(value: object) -> bool:
    """Whether a value's JSON can be parsed again, with ten more levels of nesting around it."""
    try:
        from_json(b"[" * 10 + to_json(value) + b"]" * 10)
    except ValueError:
        return False
    return True
