"""What an eval gives: each answer's outcome, and a score for each variant."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, computed_field

from runwright.evals.statistics import interval, pass_at_k

Outcome = Literal["passed", "failed", "error", "skipped"]
"""`error`: no model answered. `skipped`: the money had run out. Neither is a wrong answer."""

USUAL_K = (1, 5, 10, 100)


class Variant(BaseModel):
    """One way to get answers. With no mode they are ready samples."""

    name: str
    mode: str | None = None
    models: list[str] = []


class CaseResult(BaseModel):
    id: str
    variant: str
    attempt: int = 1
    outcome: Outcome
    detail: str | None = None
    """Why it didn't pass."""
    cut_off: bool = False
    """The answer reached its token limit."""
    cost_usd: float = 0
    seconds: float = 0
    """To make the answer, or for a sample to check it."""
    run_id: str | None = None
    """The run that made the answer."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.outcome == "passed"


class Counts(BaseModel):
    total: int
    """Answers that were asked for. Until the end, the other four add up to less."""
    passed: int
    failed: int
    errors: int
    skipped: int
    cost_usd: float

    @property
    def done(self) -> int:
        return self.passed + self.failed + self.errors + self.skipped


class Score(Counts, Variant):
    pass_rate: float | None
    """The mean of the cases' rates, over the answers that were checked."""
    interval: tuple[float, float] | None
    pass_at_k: dict[int, float]
    usd_per_answer: float | None
    seconds_per_answer: float | None


class Comparison(BaseModel):
    variant: str
    baseline_variant: str
    cases: int
    """Those with a checked answer on both sides. The rates are over these."""
    pass_rate: float | None
    baseline_pass_rate: float | None
    worse: list[str]
    better: list[str]
    p_value: float
    fell: bool


class Report(Counts):
    run_id: str
    suite: str
    status: str
    error: str | None = None
    notes: list[str] = []
    variants: list[Score]
    comparisons: list[Comparison] = []
    cases: list[CaseResult]

    @property
    def fell(self) -> bool:
        """Some variant is significantly worse than its baseline."""
        return any(comparison.fell for comparison in self.comparisons)

    @property
    def is_complete(self) -> bool:
        """It ran to its end within its budget, and every variant has a score."""
        scored = all(variant.pass_rate is not None for variant in self.variants)
        return self.status == "completed" and scored and not self.skipped


def verdicts(results: Iterable[CaseResult], variant: str) -> dict[str, list[bool]]:
    """By case, whether each of a variant's checked answers passed."""
    found = defaultdict(list)
    for result in results:
        if result.variant == variant and result.outcome in ("passed", "failed"):
            found[result.id].append(result.passed)
    return dict(found)


def count(results: Sequence[CaseResult], total: int) -> Counts:
    outcomes = Counter(result.outcome for result in results)
    return Counts(
        total=total,
        passed=outcomes["passed"],
        failed=outcomes["failed"],
        errors=outcomes["error"],
        skipped=outcomes["skipped"],
        cost_usd=round(sum(result.cost_usd for result in results), 9),
    )


def summarize(variant: Variant, results: Sequence[CaseResult], total: int) -> Score:
    own = [result for result in results if result.variant == variant.name]
    checked = [result for result in own if result.outcome in ("passed", "failed")]
    cases = list(verdicts(checked, variant.name).values())
    rate = fmean(map(fmean, cases)) if cases else None
    # Leaving out the cases with fewer than k answers would bias the estimate.
    most = min(map(len, cases), default=0)
    return Score(
        **dict(variant),
        **dict(count(own, total)),
        pass_rate=rate,
        interval=None if rate is None else interval(rate, len(cases)),
        pass_at_k={
            k: fmean(pass_at_k(len(case), sum(case), k) for case in cases)
            for k in sorted({*USUAL_K, most})
            if 1 <= k <= most
        },
        usd_per_answer=fmean(result.cost_usd for result in checked) if checked else None,
        seconds_per_answer=fmean(result.seconds for result in checked) if checked else None,
    )
