"""Rewords messages that were written for agents, so that they name the page's controls."""

import re
from collections.abc import Callable, Iterable

from pydantic import BaseModel, ValidationError

from runwright.errors import MAX_PROBLEMS_SHOWN
from runwright.notebooks.outputs import HOW_TO_GET_THE_REST

EDIT_FOR_RIGHTS = "To give it this page's rights, edit the schedule."
# Whole phrases, since a message may quote what a user or a model wrote. A {} is an id.
PHRASES = {
    " notebook_list shows the ids.": "",
    " notebook_open shows the ids.": "",
    " file_list shows its files.": "",
    " smartspawn_run_list and `runwright runs list` show yours.": "",
    f"; {HOW_TO_GET_THE_REST}": "",
    " schedule_list and `runwright schedules list` show yours.": "",
    " `runwright tools list --server saved` shows yours.": "",
    "Read cell_output before": "Look at its output before",
    "again, or use notebook_execute.": "again, or press Run all.",
    "Restart it: notebook_execute with restart.": "Press Restart.",
    "use the web page, or empty a file with file_put.": "delete some under Files.",
    "Give a timeout in seconds,": "Give a Time limit in seconds,",
    "Update that cell, or rename this.": "Choose another file name.",
    "Raise max_usd, or use": "Press Run again and raise the ceiling, or use",
    "max_usd must be from": "The ceiling must be from",
    "Raise max_tokens (or max_usd, if the budget lowered it), or lower reasoning_effort.": (
        "Press Run again, and raise Tokens in a reply or the ceiling, or lower Reasoning effort."
    ),
    "Lower max_tokens or RUNWRIGHT_MAX_OUTPUT_TOKENS.": "Lower Tokens in a reply.",
    ", lower MAX_PARALLEL_RUNS, or": ", or",
    "To wait longer, raise RUNWRIGHT_MODEL_IDLE_TIMEOUT.": (
        "The server's --model-idle-timeout sets how long a model may be silent."
    ),
    "Raise NODE_TIMEOUT_SECONDS, lower reasoning_effort, or name a faster model.": (
        "Try again later, or start the server with a higher --node-timeout-seconds."
    ),
    "Budget exceeded: max_steps is": "It reached its limit of steps, which is",
    "Budget exceeded: max_tool_calls is": "It reached its limit of tool calls, which is",
    "Budget exceeded: max_code_runs is": "It reached its limit of code runs, which is",
    "Budget exceeded: max_llm_cost_usd is": "It reached its ceiling in USD, which is",
    "Raise it, or continue the task with a new budget.": "Continue it below, with new limits.",
    " Try again, or ask for this server alone.": "",
}
# A run's code can fail in the same words, but its page has no such controls.
CELL_PHRASES = {
    "with deps_install, or with `%pip": "in a cell named requirements.txt, or with `%pip",
    "A call may ask for a timeout of up to": "Time limit, above the cells, can be up to",
}
# These name the controls of a job's pages, which lack those of PHRASES.
JOB_PHRASES = {
    " Mend the tool, or use `runwright schedules replay` or `skip` with {}.": "",
    "To give it this command's rights: runwright schedules edit {}": EDIT_FOR_RIGHTS,
    "To give it today's rights: runwright schedules edit {}": EDIT_FOR_RIGHTS,
    " (approval {})": "",
    "`runwright approvals review` asks you": "You are asked under Approvals",
    "The last firing, run {}, hasn't": "The last firing hasn't",
    "`runwright runs show` says what it waits for, and `runs cancel` ends it": (
        "Wait for it, or press Cancel the firing"
    ),
    "give it up with `runwright runs cancel {}`": "press Cancel the firing",
    "`runwright schedules events {}` lists the past ones, and `schedules replay` runs one": (
        "Under Events you can have a past one handled"
    ),
    ", or go on with --force (force=True) and change them afterwards": "",
    "To export all the same, add --force (force=True).": "Only `runwright export --force` goes on.",
}
# By pydantic's type of error.
PROBLEMS = {
    "missing": "is needed",
    "extra_forbidden": "is no field of this request",
    "int_parsing": "must be a whole number",
    "float_parsing": "must be a number",
    "finite_number": "must be a number",
    "greater_than_equal": "must be {ge:g} or more",
    "less_than_equal": "must be at most {le:,.0f}",
    "literal_error": "must be {expected}",
    "too_long": "can have at most {max_length} entries",
    "json_invalid": "is not valid JSON",
}
NODE_NAMES = {"tier": "Try", "task": "Subtask"}

_NODE_ID = re.compile(r"(?<![\w/-])[a-z]+-\d+(\.\d+)*(?![\w/-])|^[a-z]+(?= )")


def _rewording(phrases: dict[str, str]) -> Callable[[str], str]:
    """Return a function that replaces each of the phrases in a text."""
    pattern = "|".join(f"({re.escape(each)})" for each in phrases).replace(r"\{\}", r"[\w-]+")
    ours = ["", *phrases.values()]
    return lambda text: re.sub(pattern, lambda found: ours[found.lastindex or 0], text)


in_job_words = _rewording(JOB_PHRASES)
_in_run_words, _in_notebook_words = _rewording(PHRASES), _rewording(CELL_PHRASES)


def in_page_words(text: str, node_ids: Iterable[str] = ()) -> str:
    """Reword a message for the page. `node_ids` are the nodes of the run that it is about."""
    known = set(node_ids)
    text = _in_run_words(text)
    return _NODE_ID.sub(lambda id: node_name(id[0]) if id[0] in known else id[0], text)


def in_cell_words(text: str) -> str:
    return in_page_words(_in_notebook_words(text))


def without_hint(text: str) -> str:
    """Remove the hint for agents from the gap marker in a cell's clipped output."""
    return text.replace(f"; {HOW_TO_GET_THE_REST} ...]", " ...]")


def describe_fields(model: type[BaseModel], error: ValidationError) -> str:
    """Describe a form's validation errors, naming each field by its `title`."""
    sentences = []
    for problem in error.errors()[:MAX_PROBLEMS_SHOWN]:
        name = str(problem["loc"][0]) if problem["loc"] else "The request"
        label = model.model_fields[name].title if name in model.model_fields else None
        what = PROBLEMS.get(problem["type"], "is not valid").format(**problem.get("ctx", {}))
        sentences.append(f"{label or name[:80]} {what}.")
    return " ".join(sentences)


def node_name(node_id: str) -> str:
    kind, _, number = node_id.partition("-")
    return f"{NODE_NAMES.get(kind, kind.capitalize())} {number}".rstrip()
