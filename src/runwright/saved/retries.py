"""Tells whether the cause of a failed firing may pass, and how long to wait for the next try."""

import re
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from sqlalchemy import Row

from runwright.gate.effect import Effect, Stage
from runwright.gate.results import ToolResult
from runwright.http_retries import is_transient, retry_after
from runwright.json_values import JsonObject, as_list, as_object
from runwright.sandbox.output import cause_of
from runwright.saved.file_changes import IN_RETRY
from runwright.saved.job import ITEMS_FAILED

FIRST_DELAY, LONGEST_DELAY = timedelta(seconds=20), timedelta(hours=1)
LONGEST_RETRY_AFTER = timedelta(days=1)
MOST_NOTED = 1000
QUOTED_CHARACTERS = 30
SEARCHED_CHARACTERS = 5000
UNAUTHORIZED = 401
LONGEST_CAUSE = 500
MAY_REPEAT = "It isn't retried, since under --allow-network that could repeat what it has sent."
MAY_REPEAT_CHANGE = (
    "It isn't retried, since that could repeat its change to {}. Look at that, and then retry with "
    "`runwright schedules run`. In `each`, make such a change the item's last step."
)
RETRY_AFTER = re.compile(
    r"retry[-_ ]?after(?:[-_ ]?(?:seconds|(ms)))?\W{1,4}(\d{1,9}) ?(ms)?", re.I
)
PASSING_ERROR = re.compile(
    r"""
    \b(Connection(Refused|Reset|Aborted)?Error | Connect(or)?Error | URLError | RemoteDisconnected
    | (Read|Connect)Timeout\w* | TimeoutError | ECONNREFUSED | ECONNRESET | ETIMEDOUT)\b
    | \b(HTTP(\ Error)?|error)\ '?(408|429|50[0234])\b | \b(408|429|50[0234])\ \w+\ Error
    | gave\ no\ whole\ reply | stopped\ at\ its\ time\ limit | The\ database\ at\ .+\ failed:
    """,
    re.VERBOSE,
)
"""Finds in an error the outages that no call's result shows, as of `spawn` or our database."""


def delay_after(failures: int) -> timedelta:
    """Returns the pause after so many failures in a row. Each is twice the one before."""
    return min(FIRST_DELAY * (1 << min(max(failures, 1) - 1, 20)), LONGEST_DELAY)


def judge_failure(run: Row[Any], *, is_gated: bool) -> tuple[str, bool]:
    """Returns a failed firing's cause as a sentence, and whether it should be tried again.

    A retry repeats no write only if all of the firing's traffic `is_gated`, and it has left no
    change to a file that it would make again.
    """
    cause = (run.summary or run.error or "")[:LONGEST_CAUSE].rstrip()
    cause += "" if cause.endswith((".", "!", "?")) else "."
    # A failure of runwright's own, as in installing packages, says nothing and may pass.
    may_pass = run.data.get("may_pass", run.status == "failed")
    if may_pass and (path := run.data.get(IN_RETRY)):
        return f"{cause} {MAY_REPEAT_CHANGE.format(path)}", False
    return (f"{cause} {MAY_REPEAT}", False) if may_pass and not is_gated else (cause, may_pass)


@dataclass(frozen=True)
class _FailedCall:
    start: str
    """The start of its error, by which it is found in the error that ended the code."""
    is_request: bool
    is_denied: bool
    is_outage: bool
    """Whether its cause may pass, whatever the code made of it."""
    is_tool_error: bool
    retry_after: float | None


@dataclass
class FailureLog:
    """A stage of the gate that notes the calls which failed, and didn't succeed when repeated."""

    next: Stage
    failed: dict[str, _FailedCall] = field(default_factory=dict)

    async def __call__(self, effect: Effect) -> ToolResult:
        result = await self.next(effect)
        if result["successful"]:
            if self.failed:
                self.failed.pop(effect.fingerprint, None)
        elif effect.kind != "saved_tool":  # The calls inside that come through here too.
            self.failed[effect.fingerprint] = _failed_call(effect, result)
            if len(self.failed) > MOST_NOTED:
                del self.failed[next(iter(self.failed))]
        return result

    def prospects(self, error: str) -> JsonObject:
        """Returns `may_pass` for the error that ended the code, and any `retry_after` in seconds.

        A tool's own error counts only if it ended the code, since code often expects one.
        """
        calls, text = self.failed.values(), " ".join(error.split())
        messages = "\n".join(line for line in error.splitlines() if not line.startswith("  "))
        may_pass = bool(PASSING_ERROR.search(messages)) or any(
            call.is_outage or (call.is_tool_error and ("ToolError" in text or call.start in text))
            for call in calls
        )
        waits = [call.retry_after for call in calls if call.retry_after]
        longest = LONGEST_RETRY_AFTER.total_seconds()
        return {"may_pass": may_pass} | ({"retry_after": min(max(waits), longest)} if waits else {})

    def is_outage(self, error: str) -> bool:
        """Says whether the code, or each item that failed, ended because of an outage."""
        cause, failed_items = _cause_and_items(error)
        calls = [call for call in self.failed.values() if call.is_outage]
        is_named = any(call.start in cause for call in calls) or bool(PASSING_ERROR.search(cause))
        return is_named and len(calls) >= max(failed_items, 1)

    def is_denial(self, error: str) -> bool:
        """Says whether the code, or each item that failed, ended because a call was denied."""
        cause, failed_items = _cause_and_items(error)
        denied = [call for call in self.failed.values() if call.is_denied]
        # The proxy answers a denied request with 403, and most clients show no more than that.
        is_named = any(x.start in cause or (x.is_request and "403" in cause) for x in denied)
        return is_named and len(denied) >= failed_items


def _cause_and_items(error: str) -> tuple[str, int]:
    """Returns an error's cause without its traceback, and how many items it says have failed."""
    first_line = error.partition("\n")[0]
    items = re.match(rf"(\d+) items? {ITEMS_FAILED}", first_line)
    return (first_line, int(items[1])) if items else (cause_of(error, SEARCHED_CHARACTERS), 0)


def _failed_call(effect: Effect, result: ToolResult) -> _FailedCall:
    code, status, is_request = result["error_code"], result.get("status"), effect.kind == "request"
    wait = _asked_wait(result)
    is_outage = code in ("unavailable", "no_answer", "sign_in_required") or wait is not None
    if status is not None and status >= 400:
        is_outage |= is_transient(status) or status == UNAUTHORIZED
    elif is_request:  # It got no reply, or only a part of one.
        is_outage |= code == "tool_error"
    start = " ".join(str(result["error"])[:1000].split())[:QUOTED_CHARACTERS]
    is_tool_error = code == "tool_error" and not is_request
    # An approval that has expired is nobody's decision, so the firing that it ends has failed.
    is_denied = code == "denied" and start.startswith("Denied by the user")
    return _FailedCall(start, is_request, is_denied, is_outage, is_tool_error, wait)


def _asked_wait(result: ToolResult) -> float | None:
    """Reads Retry-After from a reply's headers, or from a field or the error of a tool's result."""
    headers = result.get("headers") or as_object(result["data"]).get("headers")
    pairs = [*as_object(headers).items(), *as_list(headers)]
    given = [each for each in pairs if isinstance(each, list | tuple) and len(each) == 2]
    if (seconds := retry_after({str(k).lower(): str(v) for k, v in given})) is not None:
        return seconds
    said = f"{result['error']} {'' if 'status' in result else result['data']}"
    if found := RETRY_AFTER.search(said):
        return int(found[2]) / (1000 if found[1] or found[3] else 1)
    return None
