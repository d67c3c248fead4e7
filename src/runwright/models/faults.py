"""Turns a provider's errors into faults, which say why an attempt failed and what to do."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from runwright.http_retries import is_transient
from runwright.json_values import JsonObject
from runwright.models.chat import ContextExceeded, ModelFailed, ToolsRefused
from runwright.unicode import without_surrogates

MAX_ERROR_LENGTH = 500

TRY_LATER = "Try again later, or name another model."
CHECK_KEY = "Check OPENROUTER_API_KEY."
ADD_CREDIT = "Add credit at the provider, or raise the spending limit there."
FIXES = {
    401: CHECK_KEY,
    402: ADD_CREDIT,
    403: "Check the key's permissions and guardrails at the provider, or name another model.",
    404: "Check the model's name and OPENROUTER_BASE_URL.",
    429: "Wait a little for the rate limit, lower MAX_PARALLEL_RUNS, or name another model.",
}
# The status that each code stands for, for errors that come inside an HTTP 200.
STATUSES = {
    "invalid_request": 400,
    "invalid_request_error": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
CODE_MEMBERS = ("code", "type", "status", "error_type", "error_code", "provider_code", "reason")
MESSAGE_MEMBERS = ("error", "message", "detail", "error_description")


class FaultCause(NamedTuple):
    """A known error that a retry can't cure, whatever its HTTP status."""

    codes: set[str]
    words: str
    """A pattern for the messages of servers that have no code for this error."""
    fix: str
    kind: type[ModelFailed] = ModelFailed


TOO_LONG = FaultCause(
    {"context_length_exceeded", "exceed_context_size_error", "string_above_max_length"},
    r"context.?(length|size|window|limit)|(prompt|input) is too long|request too large"
    r"|(prompt|input) (length|tokens?)\b.*exceed|maximum (prompt|input) length"
    r"|reduce the length of the messages",
    "Shorten the task, or name a model with a larger context.",
    ContextExceeded,
)
NO_TOOLS = FaultCause(
    set(),
    r"support tool|tools param requires|tool choice requires"
    r"|(tool|function) (use|calling)\W* is not (supported|enabled)",
    "Name a model that calls tools.",
    ToolsRefused,
)
BAD_LIMIT = FaultCause(
    {"integer_above_max_value"},
    r"max_(completion_)?tokens.*(too large|at most|exceed|less than|range|\d > \d)",
    "Lower max_tokens or RUNWRIGHT_MAX_OUTPUT_TOKENS.",
)
CAUSES = [
    NO_TOOLS,
    TOO_LONG,
    BAD_LIMIT,
    FaultCause(
        {
            "insufficient_quota",
            "credit_balance_exhausted",
            "billing_hard_limit_reached",
            "enforced_spend_limit_reached",
            "budget_exceeded",
        },
        r"credit balance is too low|API usage limits",
        ADD_CREDIT,
    ),
    FaultCause({"invalid_api_key", "api_key_invalid"}, r"valid API key", CHECK_KEY),
    FaultCause(
        {"content_filter", "content_policy_violation"},
        r"content management policy",
        "Reword the task, or name another model.",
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
    cause: FaultCause | None = None
    param: str | None = None
    """The member of the request that the server objects to, if it says."""

    def __str__(self) -> str:
        return self.message


class Unreachable(Fault):
    """No connection was made."""


class MemberRefused(Fault):
    """The server turned down a member of the request that the call can do without."""


class LimitUsedUp(Fault):
    """The output limit was reached before the answer began."""


def fault_from(body: object, status: int | None = None, retry_after: float | None = None) -> Fault:
    """Reads a server's error by its codes, `param` and status, and only then by its words.

    An error inside an HTTP 200 has no `status`.
    """
    error = _unwrapped(body)
    metadata = error["metadata"] if isinstance(error.get("metadata"), dict) else {}
    host_error = _unwrapped(metadata.get("raw"))  # OpenRouter passes on what the model's host said.
    details = error.get("details")
    details = [_unwrapped(each) for each in (details if isinstance(details, list) else [details])]
    parts = [error, metadata, host_error, *details]
    codes = [str(part[name]).lower() for part in parts for name in CODE_MEMBERS if name in part]

    status = status or _status_of(codes)
    message = _message(error) or _one_line(json.dumps(error) if error else "no reason given")
    if said := _host_message(metadata, host_error):
        message += f" ({said})"
    for each in details:  # Gemini has its Retry-After in the body.
        with contextlib.suppress(KeyError, ValueError):
            retry_after = retry_after or float(str(each["retryDelay"]).removesuffix("s"))
    # LiteLLM writes a missing `param` as the text "None".
    param = re.match(r"(?!None$)\w+", str(error.get("param") or host_error.get("param")))

    transient = is_transient(status) or (status == 402 and retry_after is not None)
    fix = FIXES.get(status, TRY_LATER if transient else "Name another model.")
    fault = Fault(f"error {status}: {message}", fix, transient, True, retry_after, status)
    fault.param = param[0] if param else None
    if cause := _cause_of(fault, codes):
        fault.cause, fault.kind, fault.fix, fault.transient = cause, cause.kind, cause.fix, False
    return fault


def failure(faults: Mapping[str, Fault]) -> ModelFailed:
    """Joins the faults of several models into one error, with each cause and each fix once."""
    causes = each_cause_once(
        (model, f"{fault.message.rstrip('.')}.") for model, fault in faults.items()
    )
    fixes = dict.fromkeys(fault.fix for fault in faults.values() if fault.fix)
    kinds = (fault.kind for fault in faults.values() if fault.kind is not ModelFailed)
    return next(kinds, ModelFailed)(without_surrogates(" ".join([causes, *fixes])))


def each_cause_once(causes: Iterable[tuple[str, str]]) -> str:
    """Words pairs of a model and its failure, listing together the models that failed alike."""
    models: dict[str, list[str]] = {}
    for model, cause in causes:
        models.setdefault(cause, []).append(model)
    return " ".join(f"{', '.join(ids)}: {cause}" for cause, ids in models.items())


def _unwrapped(body: object) -> JsonObject:
    """Finds an error's own object, which servers put in `error`, `detail`, a list or a string."""
    if isinstance(body, str) and body.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            body = json.loads(body)
    if isinstance(body, list) and len(body) == 1:
        body = body[0]
    while isinstance(body, dict):
        inner = body.get("error") or body.get("detail")
        if not isinstance(inner, dict):
            return body
        body = inner
    return {"message": body} if body else {}


def _status_of(codes: list[str]) -> int:
    numbers = (int(code) for code in codes if re.fullmatch("[45][0-9]{2}", code))
    return next(numbers, None) or next(filter(None, map(STATUSES.get, codes)), 502)


def _cause_of(fault: Fault, codes: list[str]) -> FaultCause | None:
    if coded := next((cause for cause in CAUSES if cause.codes.intersection(codes)), None):
        return coded
    if fault.param and {"unsupported_parameter", "unsupported_value"}.intersection(codes):
        return NO_TOOLS if fault.param == "tools" else None
    # OpenAI answers 429 to a request that is by itself over the limit for a minute.
    if fault.status == 413 or fault.message.startswith("error 429: Request too large"):
        return TOO_LONG
    if fault.status in (401, 402, 403, 429):  # The status is enough, and the words may mislead.
        return None
    return next((each for each in CAUSES if re.search(each.words, fault.message, re.I)), None)


def _message(error: JsonObject) -> str:
    said = (error.get(name) for name in MESSAGE_MEMBERS)
    return ": ".join(dict.fromkeys(_one_line(each) for each in said if each and each is not True))


def _host_message(metadata: JsonObject, host_error: JsonObject) -> str:
    """Returns what the model's host said. OpenRouter may say only "Provider returned error"."""
    names = ("raw", "reasons", "patterns", "error_type", "provider_code")
    said = _message(host_error) or next(filter(None, map(metadata.get, names)), None)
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
