"""Reads and validates cases and ready answers, before anything is spent. These functions block."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)

from runwright.errors import InvalidInput, LimitExceeded
from runwright.evals.files import FilePath, InputLine, read_lines
from runwright.runs.answers import syntax_problem
from runwright.settings import Settings
from runwright.unicode import to_utf8

Source = FilePath | Iterable[Mapping[str, Any]]
"""A file, or the objects that its lines would hold."""

SHAPES = {
    "case": "A case is {id, task, check}, or HumanEval's {task_id, prompt, test, entry_point}.",
    "sample": "A sample is {id, answer}, or HumanEval's {task_id, completion}.",
}


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


Text = Annotated[str, AfterValidator(_not_blank)]
Id = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class _Line(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, frozen=True)

    id: Id = Field(validation_alias=AliasChoices("id", "task_id"))


class CheckedCase(_Line):
    """A case in our own form: a task, and Python that checks the answer."""

    task: Text
    check: Text
    public_check: str | None = None


class FunctionCase(_Line):
    """A case in HumanEval's form: `prompt` starts a function, and `test` defines `check`."""

    prompt: Text
    test: Text
    entry_point: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\W\d]\w*$")]
    public_check: str | None = None

    @property
    def task(self) -> str:
        return (
            "Complete this Python function. Reply with the whole function in one fenced code "
            f"block.\n\n```python\n{self.prompt.strip()}\n```"
        )


class Sample(_Line):
    answer: str = Field(validation_alias=AliasChoices("answer", "completion", "canonical_solution"))


Case = CheckedCase | FunctionCase
L = TypeVar("L", bound=_Line)


def read_suite(settings: Settings, source: Source) -> list[Case]:
    cases: list[Case] = []
    positions: dict[str, str] = {}
    for record in _records(settings, source, "case"):
        fields = _fields(record, "case")
        case: Case
        if "check" not in fields and fields.keys() & {"entry_point", "test"}:
            case = _validated(FunctionCase, record, fields, "case")
            _check_code(settings, record, "test", case.test)
        else:
            case = _validated(CheckedCase, record, fields, "case")
            _check_code(settings, record, "check", case.check)
        if case.public_check:
            _check_code(settings, record, "public_check", case.public_check)
        if len(to_utf8(case.task)) > settings.task_limit:
            size = settings.task_limit.human_readable()
            raise record.refusal(f"the task is larger than {size} (RUNWRIGHT_TASK_LIMIT).")
        if earlier := positions.get(case.id):
            raise record.refusal(f"duplicate id {case.id!r}, also on {earlier}. Rename one.")
        positions[case.id] = record.position
        cases.append(case)
    return cases


def read_samples(settings: Settings, source: Source, cases: list[Case]) -> dict[str, list[str]]:
    """Returns the ready answers to each case, by its id and in the file's order."""
    answers: dict[str, list[str]] = {case.id: [] for case in cases}
    for record in _records(settings, source, "sample"):
        sample = _validated(Sample, record, _fields(record, "sample"), "sample")
        if sample.id not in answers:
            raise record.refusal(
                f"the suite has no case {sample.id!r}. Its ids look like {cases[0].id!r}."
            )
        answers[sample.id].append(sample.answer)
    return answers


def _records(settings: Settings, source: Source, noun: str) -> Iterator[InputLine]:
    if isinstance(source, str | os.PathLike):
        name, records = str(source), read_lines(settings, source)
    else:
        name = f"The list of {noun}s"
        records = (InputLine(name, f"item {n}", item) for n, item in enumerate(source, start=1))
    count = 0
    for count, record in enumerate(records, start=1):
        if count > settings.max_eval_attempts:
            raise LimitExceeded(
                f"{name} has more than {settings.max_eval_attempts:,} {noun}s. Split it, or raise "
                "RUNWRIGHT_MAX_EVAL_ATTEMPTS."
            )
        yield record
    if not count:
        raise InvalidInput(f"{name} has no {noun}s. {SHAPES[noun]}")


def _fields(record: InputLine, noun: str) -> dict[str, Any]:
    if not isinstance(record.value, Mapping):
        raise record.refusal(f"not a JSON object. Write one on each line. {SHAPES[noun]}")
    fields = {str(name).strip().lower(): value for name, value in record.value.items()}
    # Unknown members are skipped, so a misspelled `public_check` would be lost in silence.
    for name in fields.keys() & {"publiccheck", "public-check", "public check", "public_checks"}:
        fields.setdefault("public_check", fields[name])
    return fields


def _validated(shape: type[L], record: InputLine, fields: dict[str, Any], noun: str) -> L:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = {
            "missing": "is missing",
            "value_error": "is empty",
            "string_too_short": "is empty",
            "string_type": "must be text",
            "string_pattern_mismatch": "must be the name of a function",
        }.get(problem["type"], f"is wrong: {problem['msg']}")
        raise record.refusal(f"`{problem['loc'][0]}` {cause}. {SHAPES[noun]}") from None


def _check_code(settings: Settings, record: InputLine, field: str, code: str) -> None:
    if len(to_utf8(code)) > settings.source_limit:
        size = settings.source_limit.human_readable()
        raise record.refusal(f"`{field}` is larger than {size} (RUNWRIGHT_SOURCE_LIMIT).")
    if problem := syntax_problem(code):
        raise record.refusal(f"`{field}` is not valid Python: {problem}. Correct it.")
