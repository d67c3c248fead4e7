import itertools
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runwright import InvalidInput
from runwright.evals.baseline import Baseline, sign_test
from runwright.evals.report import (
    CaseResult,
    Report,
    Variant,
    count,
    interval,
    pass_at_k,
    summarize,
)

OUTCOMES = {"+": "passed", "-": "failed", "!": "error"}


def report_of(**variants):
    """A variant is a word for each case, with a sign for each answer."""
    results = [
        CaseResult(id=f"c{case}", variant=name, outcome=OUTCOMES[sign])
        for name, words in variants.items()
        for case, word in enumerate(words.split())
        for sign in word
    ]
    scores = [summarize(Variant(name=name), results, 0) for name in variants]
    counts = dict(count(results, len(results)))
    return Report(**counts, run_id="", suite="", status="completed", variants=scores, cases=results)


def compare(before, after):
    return Baseline(cases=before.cases).compare(after, 0.05)


@pytest.mark.parametrize(("passed", "cases"), [(1, 29), (15, 148), (81, 263), (19, 20)])
def test_the_interval_ends_where_the_score_test_rejects(passed, cases):
    low, high = interval(rate := passed / cases, cases)
    scores = [(rate - end) / (end * (1 - end) / cases) ** 0.5 for end in (low, high)]
    assert scores == pytest.approx([1.959964, -1.959964])


def test_the_interval_is_not_empty_at_either_end():
    assert interval(0, 20) == (0, pytest.approx(0.1611, abs=1e-4))
    assert interval(1, 20) == (pytest.approx(0.8389, abs=1e-4), 1)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_mean_over_all_draws(answers, data):
    k = data.draw(st.integers(1, len(answers)))
    expected = fmean(map(any, itertools.combinations(answers, k)))
    assert pass_at_k(len(answers), sum(answers), k) == pytest.approx(expected)


@given(st.integers(0, 5), st.integers(0, 5))
def test_the_sign_test_counts_coin_tosses(worse, better):
    tosses = itertools.product([0, 1], repeat=worse + better)
    assert sign_test(worse, better) == pytest.approx(fmean(sum(toss) >= worse for toss in tosses))


def test_the_sign_test_takes_the_largest_suite():
    assert sign_test(50_000, 50_000) == pytest.approx(0.50126, abs=1e-5)


def test_each_case_weighs_the_same_and_errors_weigh_nothing():
    (score,) = report_of(a="+++ +-! --- !!!").variants
    assert (score.passed, score.failed, score.errors) == (4, 4, 4)
    assert score.pass_at_k == pytest.approx({1: 0.5, 2: 2 / 3})
    assert score.interval == interval(0.5, 3)


def test_a_fall_is_found_in_pairs_where_the_intervals_overlap():
    before, after = report_of(a="+ " * 50 + "- " * 50), report_of(b="+ " * 45 + "- " * 55)
    assert after.variants[0].interval[1] > before.variants[0].pass_rate
    (comparison,) = compare(before, after)
    assert comparison.fell and comparison.p_value == pytest.approx(1 / 32)
    assert comparison.worse == ["c45", "c46", "c47", "c48", "c49"]


@pytest.mark.parametrize(
    "after", ["- - - - + + -", "- - - - - + +", "+ + + + + + +", "! ! ! ! ! + -"]
)
def test_noise_a_rise_and_errors_are_no_fall(after):
    (comparison,) = compare(report_of(a="+ + + + + + -"), report_of(a=after))
    assert not comparison.fell


def test_variants_are_paired_by_name_and_share_the_level():
    before = report_of(a="+ " * 6, b="+ " * 6)
    found = compare(before, report_of(b="- " * 6, a="- " * 5 + "+", c="- " * 6))
    assert [(each.variant, each.fell) for each in found] == [("b", True), ("a", False)]
    with pytest.raises(InvalidInput, match="none of these variants"):
        compare(before, report_of(c="+"))
