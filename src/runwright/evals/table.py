"""Formats a report as one table for the terminal, the run's result and the web page."""

from runwright.evals.report import BaselineComparison, Report, Score
from runwright.models.prices import format_usd
from runwright.unicode import printable_line

NO_VALUE = "-"
MOST_NAMED_CASES = 10


def table(report: Report) -> tuple[list[str], list[list[str]]]:
    """Returns the column titles and the rows."""
    ks = sorted({k for score in report.variants for k in score.pass_at_k if k > 1})
    columns = ["variant", "passed", "pass rate", "95% interval", *(f"pass@{k}" for k in ks)]
    columns += ["errors", "skipped", "cost", "s/answer"]
    return columns, [_row(score, ks) for score in report.variants]


def remarks(report: Report) -> list[str]:
    """Returns the sentences below the table: errors, cut-off answers and comparisons."""
    lines = list(filter(None, [report.error, *report.notes]))
    for outcome, number, words in (
        ("error", report.errors, "got no answer from a model"),
        ("skipped", report.skipped, "were skipped for lack of money"),
    ):
        if number:
            first = next(result for result in report.cases if result.outcome == outcome)
            lines.append(
                f"{number} of {report.total} attempts {words}, and count in no rate. "
                f"The first, at {first.id}: {first.detail}"
            )
    if cut := sum(result.cut_off and result.outcome == "failed" for result in report.cases):
        lines.append(
            f"{cut} of the {report.failed} wrong answers were cut off at their token limit. "
            "That limit also shrinks as the money runs out."
        )
    lines += map(_verdict, report.comparisons)
    # Ids and providers' messages are untrusted, and may be shown on a terminal.
    return [printable_line(line) for line in lines]


def markdown(report: Report) -> str:
    columns, rows = table(report)
    lines = [columns, ["---"] * len(columns), *rows]
    cells = (" | ".join(cell.replace("|", r"\|") for cell in line) for line in lines)
    return "\n\n".join(["\n".join(f"| {line} |" for line in cells), *remarks(report)])


def _row(score: Score, ks: list[int]) -> list[str]:
    seconds = score.seconds_per_answer
    return [
        score.name,
        f"{score.passed}/{score.passed + score.failed}",
        _percent(score.pass_rate),
        " to ".join(map(_percent, score.interval)) if score.interval else NO_VALUE,
        *(_percent(score.pass_at_k.get(k)) for k in ks),
        str(score.errors),
        str(score.skipped),
        format_usd(score.cost_usd),
        NO_VALUE if seconds is None else f"{seconds:.{3 if seconds < 1 else 1}f}",
    ]


def _verdict(comparison: BaselineComparison) -> str:
    worse = comparison.worse
    named = ", ".join(worse[:MOST_NAMED_CASES]) + (", ..." if worse[MOST_NAMED_CASES:] else "")
    return (
        f"{comparison.variant}: {'a significant' if comparison.fell else 'no significant'} fall "
        f"from the baseline (p = {comparison.p_value:.2g}). "
        f"{_percent(comparison.baseline_pass_rate)} to {_percent(comparison.pass_rate)} on "
        f"{comparison.cases} cases: {len(comparison.better)} better, {len(worse)} worse"
        f"{f' ({named})' if worse else ''}."
    )


def _percent(rate: float | None) -> str:
    return NO_VALUE if rate is None else f"{rate:.1%}"
