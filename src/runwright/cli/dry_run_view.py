"""Prints what a dry run found."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING

from runwright.cli.output import printable

if TYPE_CHECKING:
    from runwright.saved.dry.results import DryRunResult, HeldWrite


def print_writes(writes: list[HeldWrite]) -> None:
    for write in writes:
        arguments = json.dumps(write.arguments, ensure_ascii=False)
        print(printable(f"It would call {write.server}.{write.tool} {arguments}"))


def print_dry_run(tried: DryRunResult) -> None:
    """Prints the findings, and on stderr the logs, error, problems and notes."""
    if tried.runs is None:
        if tried.logs:
            print(printable(tried.logs.rstrip("\n")), file=sys.stderr)
        print_writes(tried.writes)
        if tried.success:
            result = json.dumps(tried.result, ensure_ascii=False)
            print(
                printable(f"{'' if tried.writes else 'It would make no write. '}It gave: {result}")
            )
    for run in tried.runs or ():
        when = f"{run.started_at.astimezone():%Y-%m-%d %H:%M}"
        heading = f"{run.run_id}  {when}  {run.status}: {'the same' if run.same else 'differs'}"
        print(printable("\n  ".join([heading, *run.differences, *run.notes])))
    for line in filter(None, [tried.error, tried.stopped, *tried.problems, *tried.notes]):
        print(printable(line), file=sys.stderr)
