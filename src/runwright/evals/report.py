"""An eval's report: each answer's outcome, and a score for each variant.

The unit of every estimate is the case, not the answer.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Literal

from pydantic import BaseModel, computed_field

CaseOutcome = Literal["passed", "failed", "error", "skipped"]
"""`error` means that no model answered, and `skipped` that money ran out. No rate counts them."""

USUAL_K = (1, 5, 10, 100)
Z_95 = NormalDist().inv_cdf(0.975)


class Variant(BaseModel):
    """One way to get answers: a mode with its models, or ready samples if `mode` is None."""

    name: str
    mode: str | None = None
    models: list[str] = []


class CaseResult(BaseModel):
    id: str
    variant: str
    attempt: int = 1
    outcome: CaseOutcome
    detail: str | None = None
    """Why it didn't pass."""
    cut_off: bool = False
    """The answer reached its token limit."""
    cost_usd: float = 0
    seconds: float = 0
    """The time taken to make the answer, or to check it if it is a sample."""
    run_id: str | None = None
    """The run that made the answer."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.outcome == "passed"


class Counts(BaseModel):
    total: int
    """The answers that were asked for. While the eval runs, the four counts add up to less."""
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


class BaselineComparison(BaseModel):
    variant: str
    baseline_variant: str
    cases: int
    """The number of cases with a checked answer on both sides. The rates are over these."""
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
    comparisons: list[BaselineComparison] = []
    cases: list[CaseResult]

    @property
    def fell(self) -> bool:
        """Whether some variant is significantly worse than its baseline."""
        return any(comparison.fell for comparison in self.comparisons)

    @property
    def is_complete(self) -> bool:
        """Whether the eval ran to its end within its budget, and every variant has a score."""
        scored = all(variant.pass_rate is not None for variant in self.variants)
        return self.status == "completed" and scored and not self.skipped


def verdicts(results: Iterable[CaseResult], variant: str) -> dict[str, list[bool]]:
    """Returns, for each case, whether each of a variant's checked answers passed."""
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


def interval(rate: float, cases: int) -> tuple[float, float]:
    """Returns Wilson's 95% interval. Answers to one case are alike, so repeats don't narrow it."""
    spread = Z_95**2 / cases
    centre = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return (centre - half if rate > 0 else 0.0), (centre + half if rate < 1 else 1.0)


def pass_at_k(answers: int, passed: int, k: int) -> float:
    """Returns the chance that k answers, drawn without replacement, include one that passed."""
    return 1 - math.comb(answers - passed, k) / math.comb(answers, k)
