"""Compares an eval with an earlier one, case by case."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean

from pydantic import BaseModel, ValidationError

from runwright.errors import InvalidInput, describe_problems
from runwright.evals.files import FilePath, read_text
from runwright.evals.report import BaselineComparison, CaseResult, Report, verdicts
from runwright.settings.evals import EvalSettings


class Baseline(BaseModel):
    cases: list[CaseResult]

    def partners(self, variants: Sequence[str], ids: Collection[str]) -> dict[str, str]:
        """Pairs each variant with the baseline's variant of that name, or with its only one."""
        earlier = list(dict.fromkeys(result.variant for result in self.cases))
        if len(earlier) == 1:
            partners = dict.fromkeys(variants, earlier[0])
        else:
            partners = {name: name for name in variants if name in earlier}
        if earlier and not partners:
            raise InvalidInput(
                f"The baseline has none of these variants, only: {'; '.join(earlier)}. Give the "
                "same --mode and --model, or a baseline with one variant."
            )
        if not any(verdicts(self.cases, name).keys() & ids for name in partners.values()):
            raise InvalidInput(
                "The baseline has no checked answer to any of these cases. Give an earlier "
                "result of the same suite."
            )
        return partners

    def compare(self, report: Report, significance: float) -> list[BaselineComparison]:
        names = [variant.name for variant in report.variants]
        partners = self.partners(names, {result.id for result in report.cases})
        # Bonferroni's correction: more variants must not mean more false alarms.
        level = significance / len(partners)
        return [self._compare(report, name, partner, level) for name, partner in partners.items()]

    def _compare(self, report: Report, name: str, partner: str, level: float) -> BaselineComparison:
        earlier = verdicts(self.cases, partner)
        pairs = {
            case: (fmean(earlier[case]), fmean(answers))
            for case, answers in verdicts(report.cases, name).items()
            if case in earlier
        }
        worse = [case for case, (before, after) in pairs.items() if after < before]
        better = [case for case, (before, after) in pairs.items() if after > before]
        p_value = sign_test(len(worse), len(better))
        return BaselineComparison(
            variant=name,
            baseline_variant=partner,
            cases=len(pairs),
            pass_rate=fmean(after for _, after in pairs.values()) if pairs else None,
            baseline_pass_rate=fmean(before for before, _ in pairs.values()) if pairs else None,
            worse=worse,
            better=better,
            p_value=p_value,
            fell=p_value < level,
        )


def read_baseline(settings: EvalSettings, source: FilePath | Report) -> Baseline:
    if isinstance(source, Report):
        return Baseline(cases=source.cases)
    try:
        return Baseline.model_validate_json(read_text(settings, source))
    except ValidationError as error:
        cause = describe_problems(error)
        raise InvalidInput(
            f"{source} is not an eval's result ({cause}). Make one with "
            "`runwright eval SUITE --json > FILE`."
        ) from None


def sign_test(worse: int, better: int) -> float:
    """Returns the chance that at least `worse` cases get worse, if each change is a coin toss."""
    changed = worse + better
    scale = math.lgamma(changed + 1) - changed * math.log(2)
    chances = (
        math.exp(scale - math.lgamma(count + 1) - math.lgamma(changed - count + 1))
        for count in range(better + 1)
    )
    return min(1.0, math.fsum(chances))
