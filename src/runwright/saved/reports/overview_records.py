"""All that it takes to understand and mend a tool, and how to cut that down to a size."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from pydantic_core import to_json

from runwright.gate.redaction import Redactor
from runwright.gate.results import Outcome
from runwright.json_values import OMIT_IF_EMPTY, OMIT_IF_NONE, FrozenModel, JsonObject
from runwright.sandbox.output import shortened
from runwright.saved.records import Schedule

SIZES = ((8000, 10), (4000, 10), (2000, 6), (1000, 4), (400, 2), (150, 1))
"""The characters of a value and the entries of a list. The first pair that fits is used."""
LONG_FIELDS = {"state", "arguments", "result", "error", "logs", "summary", "cause", "problem"}


class VersionLine(FrozenModel):
    version: int
    created_at: datetime


class IncidentLine(FrozenModel):
    kind: str
    cause: str
    fix: str
    since: datetime


class CallLine(FrozenModel):
    name: str
    arguments: Any
    outcome: Outcome | None
    error: str | None = OMIT_IF_NONE
    result: Any = OMIT_IF_NONE


class RunLine(FrozenModel):
    """A past run. The fields after `summary` are set only for the last one that failed."""

    run_id: str
    version: int
    status: str
    created_at: datetime
    summary: str | None
    arguments: Any = OMIT_IF_NONE
    error: str | None = OMIT_IF_NONE
    logs: str | None = OMIT_IF_NONE
    calls: list[CallLine] = OMIT_IF_EMPTY
    """Its last calls, with the first of each tool, oldest first."""


class ToolOverview(FrozenModel):
    name: str
    version: int
    live_version: int
    signature: str
    uses: list[str]
    code: str | None = OMIT_IF_NONE
    """It is whole, or else left out."""
    versions: list[VersionLine]
    state: Any
    rules: list[str] = OMIT_IF_EMPTY
    schedules: list[Schedule]
    incidents: list[IncidentLine]
    runs: list[RunLine]
    """Newest first."""
    notes: list[str] = OMIT_IF_EMPTY

    def fitted(self, limit: int, pass_env: Sequence[str] = ()) -> "ToolOverview":
        """Returns a copy whose JSON has at most `limit` characters, with its state redacted."""
        for each in self._ever_smaller(Redactor(pass_env)):
            if len(to_json(each).decode()) <= limit:
                break
        return each

    def _ever_smaller(self, redact: Redactor) -> Iterator["ToolOverview"]:
        whole = json.loads(json.dumps(self.model_dump(), default=str))
        whole["state"] = redact(whole["state"])
        note = f"The code is too long for this result. Read runwright://saved/{self.name}."
        without_code = {"code": None, "notes": [note], "signature": shortened(self.signature, 500)}
        for fields in (whole, whole | without_code):
            for width, count in SIZES:
                yield ToolOverview(**_cut(fields, width, count))
        lists = dict.fromkeys(("uses", "versions", "rules", "schedules", "incidents"), ())
        yield ToolOverview(**_cut(whole | without_code | lists, *SIZES[-1]))


def _cut(fields: JsonObject, width: int, count: int) -> JsonObject:
    """Shortens the long values and lists of an overview, or of one of its entries."""
    cut = dict(fields)
    for name, value in fields.items():
        if name in ("state", "arguments") and "schedule_id" in fields:
            is_long = shortened(value, width) is not value  # These must stay an object and a word.
            cut[name] = {"…": shortened(value, width)} if is_long else value
        elif name in LONG_FIELDS:
            cut[name] = shortened(value, width)
        elif name == "rules":
            cut[name] = [shortened(each, width) for each in value[:count]]
        elif name in ("versions", "schedules", "incidents", "runs", "calls"):
            # The failed run stays, however many have come after it.
            kept = [each for at, each in enumerate(value) if at < count or each.get("error")]
            cut[name] = [_cut(each, width, count) for each in kept]
    return cut
