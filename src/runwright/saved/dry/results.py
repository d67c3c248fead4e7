"""The results of testing a tool."""

from datetime import datetime
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from runwright.json_values import OMIT_IF_EMPTY, OMIT_IF_NONE, FrozenModel, JsonObject
from runwright.sandbox.output import clip

CUT_LISTS = ("writes", "already_sent", "runs")
CUT_VALUES = ("result", "example_result", "error", "logs")
SPARE_CHARACTERS = 400
"""Room for the notes that say what was left out."""


class HeldWrite(FrozenModel):
    """A write that a dry run held back. For an HTTP request, these are its host and method."""

    server: str
    tool: str
    arguments: JsonObject
    """Credentials are redacted, and each argument is cut after 5,000 characters."""


class Comparison(FrozenModel):
    """How some code does on the input of one past run."""

    run_id: str
    started_at: datetime
    status: str
    """How that run ended then."""
    success: bool
    """Whether the code succeeds on its input now."""
    same: bool
    """Whether its writes, its state, and its result or error are as they were."""
    differences: list[str]
    notes: list[str] = OMIT_IF_EMPTY
    """What could not be reproduced."""


class DryRunResult(FrozenModel):
    """What a tool would do. Against past runs, `result` and `writes` are those of the newest."""

    success: bool
    """Whether the code ran to its end, and with `runs` whether it did on all of them."""
    result: Any = None
    error: str | None = None
    stopped: str | None = OMIT_IF_NONE
    """How far the code got, if its error may come from the dry run and not from the code."""
    writes: list[HeldWrite] = []
    already_sent: list[HeldWrite] = OMIT_IF_EMPTY
    """The writes that an earlier run has made, and that wouldn't be sent again."""
    problems: list[str] = []
    """What the type check found."""
    logs: str = Field("", exclude_if=lambda text: not text)
    notes: list[str] = OMIT_IF_EMPTY
    runs: list[Comparison] | None = OMIT_IF_NONE


def fitted(fields: JsonObject, limit: int) -> JsonObject:
    """Halves the largest part of a test's or save's result, until its JSON fits `limit`."""

    def as_text(value: object) -> str:
        return to_json(value, serialize_unknown=True).decode()

    cut = dict(fields)
    while len(as_text(cut)) > limit - SPARE_CHARACTERS:
        name = max((*CUT_LISTS, *CUT_VALUES), key=lambda each: len(as_text(cut.get(each))))
        value = cut.get(name)
        if len(text := value if isinstance(value, str) else as_text(value)) < SPARE_CHARACTERS:
            break
        if name in CUT_LISTS:  # A run that is the same is the first to go.
            order = sorted(range(len(cut[name])), key=lambda at: cut[name][at].get("same", False))
            cut[name] = [cut[name][at] for at in sorted(order[: len(order) // 2])]
        else:
            cut[name] = clip(text, len(text) // 2)
    notes = [
        f"Only {len(cut[name])} of the {len(fields[name])} in {name} fit this result."
        for name in CUT_LISTS
        if cut.get(name) != fields.get(name)
    ]
    return cut | {"notes": [*cut.get("notes", ()), *notes]} if notes else cut
