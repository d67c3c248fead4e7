"""The estimates and the test. In each of them the case is the unit, not the answer."""

import math
from statistics import NormalDist

Z_95 = NormalDist().inv_cdf(0.975)


def interval(rate: float, cases: int) -> tuple[float, float]:
    """Wilson's 95% interval. Answers to one case are alike, so repeats don't narrow it."""
    spread = Z_95**2 / cases
    centre = (rate + spread / 2) / (1 + spread)
    half = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4) / (1 + spread)
    return (centre - half if rate > 0 else 0.0), (centre + half if rate < 1 else 1.0)


def pass_at_k(answers: int, passed: int, k: int) -> float:
    """The chance that k of the answers, drawn without replacement, hold one that passed."""
    return 1 - math.comb(answers - passed, k) / math.comb(answers, k)


def sign_test(worse: int, better: int) -> float:
    """The chance of so many cases getting worse, or more, if a change were a coin toss."""
    changed = worse + better
    scale = math.lgamma(changed + 1) - changed * math.log(2)
    chances = (
        math.exp(scale - math.lgamma(count + 1) - math.lgamma(changed - count + 1))
        for count in range(better + 1)
    )
    return min(1.0, math.fsum(chances))
