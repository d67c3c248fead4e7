"""Timing that stays fair while the machine's speed drifts."""

import statistics
import time
from collections.abc import Callable


def medians(
    *contenders: Callable[[], object], rounds: int = 200, warmup: int = 5, pause: float = 0
) -> list[float]:
    """Each contender's median, in ms. They take turns, with `pause` seconds before each.

    One that returns a float has timed itself, in ms, and so can leave out its set-up.
    """
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(warmup + rounds):
        for contender, own in zip(contenders, times, strict=True):
            if pause:
                time.sleep(pause)
            started = time.perf_counter()
            result = contender()
            own.append(result if isinstance(result, float) else milliseconds_since(started))
    return [statistics.median(own[warmup:]) for own in times]


def milliseconds_since(started: float) -> float:
    return (time.perf_counter() - started) * 1000
