"""Spending as stacked bars: one bar a day, one colour a model. Lengths are in percent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from runwright.clock import now
from runwright.models.accounts import DailySpend

DAYS = 30
COLOURS = 6
OTHERS = "Other models"


@dataclass
class Series:
    name: str
    colour: int
    usd: float = 0
    """The amount that was billed."""
    unconfirmed: float = 0
    calls: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Piece:
    series: Series | None
    """None for the day's unconfirmed calls, which lie on top."""
    day: date
    usd: float
    x: float
    y: float
    height: float


@dataclass(frozen=True)
class Chart:
    days: list[date]
    series: list[Series]
    pieces: list[Piece]
    top: float
    """The USD at the upper edge."""
    total: float
    today: float
    unconfirmed: float
    """What calls of unknown cost may add to `total`."""


def spending_chart(spending: Sequence[DailySpend]) -> Chart | None:
    if not spending:
        return None
    today = now().date()
    days = [today - timedelta(back) for back in reversed(range(DAYS))]
    series_of = _series_by_model(spending)
    by_day: defaultdict[date, list[float]] = defaultdict(lambda: [0.0] * COLOURS)
    unconfirmed: defaultdict[date, float] = defaultdict(float)
    for entry in spending:
        series = series_of[entry.model]
        series.usd += entry.billed
        series.unconfirmed += entry.unconfirmed
        series.calls += entry.calls
        series.tokens += entry.prompt_tokens + entry.completion_tokens
        by_day[entry.day][series.colour] += entry.billed
        unconfirmed[entry.day] += entry.unconfirmed
    top = _round_up(max(sum(by_day[day]) + unconfirmed[day] for day in unconfirmed))
    every = list({series.colour: series for series in series_of.values()}.values())
    pieces = []
    for place, day in enumerate(days):
        y = 100.0
        for shown, usd in [*zip(every, by_day[day], strict=False), (None, unconfirmed[day])]:
            if height := 100 * usd / top:
                y -= height
                pieces.append(Piece(shown, day, usd, 100 * place / DAYS, y, height))
    total = sum(each.usd for each in every)
    return Chart(days, every, pieces, top, total, sum(by_day[today]), sum(unconfirmed.values()))


def _series_by_model(spending: Sequence[DailySpend]) -> dict[str, Series]:
    """Give each model a series, most expensive first. Models past the last colour share one."""
    totals: defaultdict[str, float] = defaultdict(float)
    for entry in spending:
        totals[entry.model] += entry.usd
    models = sorted(totals, key=totals.__getitem__, reverse=True)
    named = COLOURS if len(models) <= COLOURS else COLOURS - 1
    others = Series(OTHERS, named)
    return {model: Series(model, at) if at < named else others for at, model in enumerate(models)}


def _round_up(usd: float) -> float:
    """Round up to an amount whose half is also a round number, for the axis."""
    unit = 10.0 ** math.floor(math.log10(max(usd, 0.0001)))
    return next(step * unit for step in (1, 2, 3, 4, 6, 8, 10, 20) if step * unit >= usd)
