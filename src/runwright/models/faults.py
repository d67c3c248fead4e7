"""Why an attempt gave no answer, and what the user can do about it."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from runwright.models.chat import ContextExceeded, ModelFailed, ToolsRefused
from runwright.unicode import without_surrogates

TRANSIENT = {408, 429, 500, 502, 503, 504, 524, 529}
MAX_ERROR_LENGTH = 500

TRY_LATER = "Try again later, or name another model."
FIXES = {
    401: "Check OPENROUTER_API_KEY.",
    402: "Add credit at the provider.",
    403: "Check the key's permissions and guardrails at the provider, or name another model.",
    404: "Check the model's name and OPENROUTER_BASE_URL.",
    429: "Wait a little, lower MAX_PARALLEL_RUNS, or name another model.",
}
# Servers agree on no code for these, so they are known by their words.
KINDS: list[tuple[str, type[ModelFailed], str]] = [
    (
        "support tool|tools param requires|tool choice requires",
        ToolsRefused,
        "Name a model that calls tools.",
    ),
    (
        "context.(length|size|window)|prompt is too long",
        ContextExceeded,
        "Shorten the task, or name a model with a larger context.",
    ),
]


@dataclass
class Fault(Exception):
    """An attempt that gave no answer."""

    message: str
    fix: str = TRY_LATER
    transient: bool = False
    maybe_billed: bool = True
    retry_after: float | None = None
    status: int | None = None
    kind: type[ModelFailed] = ModelFailed

    def __str__(self) -> str:
        return self.message


class Unreachable(Fault):
    """No connection was made."""


class MemberRefused(Fault):
    """The server turned down a member of the request that the call can do without."""


class LimitUsedUp(Fault):
    """The output limit was reached before the answer began."""


def fault_from(error: object, status: int | None = None, retry_after: float | None = None) -> Fault:
    """Reads an `error` member. Inside an HTTP 200 there is no `status`, and its code decides."""
    details = error if isinstance(error, dict) else {"message": error}
    code = str(details.get("code"))
    status = status or (int(code) if re.fullmatch("[0-9]{3}", code) else 502)
    message = _one_line(details.get("message") or details.get("detail") or "no reason given")
    if isinstance(metadata := details.get("metadata"), dict) and (cause := _cause(metadata)):
        message += f" ({cause})"
    transient = status in TRANSIENT or (status == 402 and retry_after is not None)
    fix = FIXES.get(status, TRY_LATER if transient else "Name another model.")
    fault = Fault(f"error {status}: {message}", fix, transient, True, retry_after, status)
    for words, kind, fix in KINDS:
        if status != 429 and re.search(words, message, re.IGNORECASE):
            fault.kind, fault.fix, fault.transient = kind, fix, False
    return fault


def failure(faults: Mapping[str, Fault]) -> ModelFailed:
    """One error for the faults of several models. It says each cause and each fix once."""
    causes = each_cause_once(
        (model, f"{fault.message.rstrip('.')}.") for model, fault in faults.items()
    )
    fixes = dict.fromkeys(fault.fix for fault in faults.values() if fault.fix)
    kinds = (fault.kind for fault in faults.values() if fault.kind is not ModelFailed)
    return next(kinds, ModelFailed)(without_surrogates(" ".join([causes, *fixes])))


def each_cause_once(causes: Iterable[tuple[str, str]]) -> str:
    """Takes pairs of a model and why it failed."""
    models: dict[str, list[str]] = {}
    for model, cause in causes:
        models.setdefault(cause, []).append(model)
    return " ".join(f"{', '.join(ids)}: {cause}" for cause, ids in models.items())


def _cause(metadata: dict[str, Any]) -> str:
    """OpenRouter's own message is often only "Provider returned error"."""
    raw = metadata.get("raw")
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        raw = json.loads(raw)  # type: ignore[arg-type]
    while isinstance(raw, dict) and (inner := raw.get("error") or raw.get("message")):
        raw = inner
    names = ("reasons", "patterns", "error_type", "provider_code")
    said = raw or next(filter(None, map(metadata.get, names)), None)
    if isinstance(said, list):
        said = ", ".join(map(str, said))
    return ": ".join(_one_line(part) for part in (metadata.get("provider_name"), said) if part)


def _one_line(said: object) -> str:
    text = str(said)
    if re.match(r"\s*<(!doctype|html|head|body)", text, re.IGNORECASE):
        title = re.search(r"<(?:title|h1)>([^<]+)", text, re.IGNORECASE)
        text = title[1] if title else "a web page came in place of a reply"
    return without_surrogates(
        " ".join(text[: 10 * MAX_ERROR_LENGTH].split())[:MAX_ERROR_LENGTH].rstrip(".")
    )
