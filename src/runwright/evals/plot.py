"""Draws quality against cost. matplotlib comes with the extra `plot`."""

import importlib.util
import itertools
import warnings
from pathlib import Path

from runwright.errors import InvalidInput, Unavailable
from runwright.evals.report import Report

SUFFIXES = (".png", ".svg", ".pdf")
MARKERS = "osD^vP"


def check_target(path: Path) -> None:
    """Raises now if the plot could not be written, rather than after the money is spent."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise InvalidInput(f"Can't draw {path}: give a file that ends in .png, .svg or .pdf.")
    if not path.parent.is_dir():
        raise InvalidInput(f"Can't draw {path}: there is no such folder. Create it first.")
    if importlib.util.find_spec("matplotlib") is None:
        raise Unavailable("A plot needs matplotlib. Install runwright's extra `plot`.")


def draw(report: Report, path: Path) -> None:
    """Plots pass rate against cost, or against time if every answer was free."""
    check_target(path)
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7, 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    is_paid = any(score.usd_per_answer for score in report.variants)
    costs = []
    for score, marker in zip(report.variants, itertools.cycle(MARKERS)):
        if score.pass_rate is None or score.interval is None:
            continue
        costs.append((score.usd_per_answer if is_paid else score.seconds_per_answer) or 0)
        low, high = score.interval
        bars = [[score.pass_rate - low], [high - score.pass_rate]]
        axes.errorbar(
            costs[-1], score.pass_rate, bars, fmt=marker, capsize=4, label=_literal(score.name)
        )
    axes.set(
        title=_literal(report.suite),
        xlabel="USD per answer" if is_paid else "seconds per answer (nothing was billed)",
        ylabel="pass rate, with its 95% interval",
        xlim=(0, 1.1 * max(costs, default=0) or 1),
        ylim=(-0.02, 1.02),
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    if costs:
        figure.legend(loc="outside lower center", frameon=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # About letters that the font lacks.
            figure.savefig(path, format=path.suffix[1:].lower())
    except OSError as error:
        raise InvalidInput(f"Can't write {path}: {error.strerror}. Give another path.") from None


def _literal(text: str) -> str:
    """Escapes dollar signs, between which matplotlib would read a formula."""
    return text.replace("$", r"\$")
