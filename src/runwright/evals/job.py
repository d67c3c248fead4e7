"""An eval's options, and the description of its work that is stored with its run."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from runwright.errors import InvalidInput, LimitExceeded, describe_problems
from runwright.evals.report import Variant
from runwright.evals.suite import Case, Source, read_samples, read_suite
from runwright.runs.request import parse_request
from runwright.settings import Settings
from runwright.settings.group import CommaList
from runwright.unicode import without_surrogates

SAMPLES = Variant(name="samples")


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    modes: CommaList = []
    models: CommaList = []
    repeat: int = Field(1, ge=1)
    limit: int | None = Field(None, ge=1)
    max_usd: float | None = Field(None, ge=0)
    max_tokens: int | None = None
    timeout: float | None = Field(None, gt=0)


@dataclass(frozen=True)
class CaseAttempt:
    """One answer to one case, which is made or taken from the samples. It is a node of the run."""

    node_id: str
    case: Case
    variant: Variant
    number: int


class Job(BaseModel):
    suite: str
    cases: list[Case]
    samples: dict[str, list[str]] | None
    variants: list[Variant]
    options: Options

    def answers_to(self, case: Case) -> int:
        """Returns how many answers each variant gives to a case."""
        return self.options.repeat if self.samples is None else len(self.samples[case.id]) or 1

    @property
    def answers_per_variant(self) -> int:
        return sum(map(self.answers_to, self.cases))

    def attempts(self) -> Iterator[CaseAttempt]:
        """Goes case by case, so that the variants have met the same cases if money runs out."""
        for row, case in enumerate(self.cases, start=1):
            for number in range(1, self.answers_to(case) + 1):
                for column, variant in enumerate(self.variants, start=1):
                    yield CaseAttempt(f"case-{row}.{column}.{number}", case, variant, number)

    def notes(self) -> list[str]:
        if missing := sum(not answers for answers in (self.samples or {}).values()):
            return [f"{missing} of {len(self.cases)} cases have no sample, and count as failed."]
        return []


def parse_options(**given: Any) -> Options:
    """Validates an eval's options. An option that is None is unset."""
    try:
        return Options(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise InvalidInput(f"Bad eval options. {describe_problems(error)}.") from None


def make_job(settings: Settings, suite: Source, samples: Source | None, options: Options) -> Job:
    """Reads and checks the suite and the samples. This blocks."""
    if options.timeout and options.timeout > settings.max_cell_timeout:
        raise LimitExceeded(
            f"A check's timeout is at most {settings.max_cell_timeout:g} s "
            "(RUNWRIGHT_MAX_CELL_TIMEOUT)."
        )
    if samples is not None and (options.modes or options.models or options.repeat > 1):
        raise InvalidInput(
            "Samples are ready answers, so they take no mode, model or repeat. Give one or the "
            "other. For pass@k, put several samples for each case in the file."
        )
    cases = read_suite(settings, suite)
    answers = None if samples is None else read_samples(settings, samples, cases)
    cases = cases[: options.limit]
    name = Path(suite).name if isinstance(suite, str | os.PathLike) else "a list of cases"
    job = Job(
        suite=without_surrogates(name),
        cases=cases,
        samples=answers and {case.id: answers[case.id] for case in cases},
        variants=_variants(options.modes, options.models) if samples is None else [SAMPLES],
        options=options,
    )
    if (total := job.answers_per_variant * len(job.variants)) > settings.max_eval_attempts:
        raise LimitExceeded(
            f"This eval has {total:,} attempts, and the most is {settings.max_eval_attempts:,}. "
            "Set a limit, repeat less, or raise RUNWRIGHT_MAX_EVAL_ATTEMPTS."
        )
    return job


def _variants(modes: Sequence[str], models: Sequence[str]) -> list[Variant]:
    """Lists what is compared. `single` tries each model alone, and other modes get them all."""
    variants = {}
    for given in modes or ["single"]:
        mode = parse_request("", {"mode": given}).mode
        groups = [[model] for model in models] if mode == "single" and models else [list(models)]
        for group in groups:
            name = f"{mode} {', '.join(group)}".strip()
            variants[name] = Variant(name=name, mode=mode, models=group)
    return list(variants.values())
