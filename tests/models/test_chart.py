import pytest

from runwright.clock import now
from runwright.models.accounts import DailySpend
from runwright.web.views.chart import spending_chart


def test_unconfirmed_calls_lie_on_top_and_stay_out_of_the_totals():
    counts = {"calls": 3, "prompt_tokens": 1, "completion_tokens": 1}
    chart = spending_chart(
        [DailySpend(day=now().date(), model="m", usd=1.67, unconfirmed=1.27, **counts)]
    )
    assert (chart.today, chart.total, chart.unconfirmed, chart.top) == (0.4, 0.4, 1.27, 2)
    billed, unconfirmed = chart.pieces
    assert (billed.series.name, unconfirmed.series) == ("m", None)
    assert unconfirmed.y + unconfirmed.height == pytest.approx(billed.y)
