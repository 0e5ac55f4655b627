"""Conclusions from a sweep: the link's latency and bandwidth, and which size to choose."""

import math
import statistics
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ..planning.profile import Link
from .turns import Timing, speedup

LEAST_ROUNDS = 5
_LEAST_GAIN, _LEAST_DDP_GAIN = 0.03, 0.02
_SHARE_OF_ROUNDS = 0.8


class Fit(NamedTuple):
    link: Link
    worst_error: float  # Of the line against a measurement, as a fraction of the measurement.


class Advice(NamedTuple):
    """`verdict` is "noise" if no size is clearly faster than another, and "keep" if some are but
    none beats the default. Only with "change" is there a `size`, and its `gain` on the default."""

    verdict: Literal["noise", "keep", "change"]
    size: int | None = None
    gain: float | None = None


def fit_link(seconds: Mapping[int, float]) -> Fit | None:
    """The least-squares line through the smallest message's time.

    A free intercept would be lost in the noise of the largest messages. None if latency is most of
    even the largest one's time, since then the sizes say nothing about bandwidth.
    """
    least = min(seconds)
    if seconds[max(seconds)] < 2 * seconds[least]:
        return None
    rise = sum((size - least) * (took - seconds[least]) for size, took in seconds.items())
    slope = rise / sum((size - least) ** 2 for size in seconds)
    if slope <= 0:
        return None
    link = Link(max(seconds[least] - least * slope, 0.0), 1 / slope)
    return Fit(link, max(abs(link.seconds(size) / took - 1) for size, took in seconds.items()))


def clearly_faster(one: Timing, other: Timing) -> bool:
    """By more than their spreads together, and in nearly every round."""
    rounds = len(one.samples)
    wins = sum(own < theirs for own, theirs in zip(one.samples, other.samples))
    return (
        rounds >= LEAST_ROUNDS
        and wins >= math.ceil(_SHARE_OF_ROUNDS * rounds)
        and speedup(one, other) > 1 + max(_LEAST_GAIN, one.spread + other.spread)
    )


def advise(default: Timing, sizes: Mapping[int, Timing], default_size: int | None = None) -> Advice:
    """Of the sizes that tie for first, the smallest: it overlaps best with compute.

    If `default_size` was swept too, the default has been measured twice, and both must be beaten.
    """
    defaults = default, sizes.get(default_size or 0, default)
    better = {
        size: each
        for size, each in sizes.items()
        if all(clearly_faster(each, other) for other in defaults)
    }
    if better:
        best = min(better.values(), key=lambda each: each.median)
        size = min(size for size, each in better.items() if not clearly_faster(best, each))
        return Advice("change", size, speedup(better[size], default))
    everyone = [default, *sizes.values()]
    differ = any(clearly_faster(one, other) for one in everyone for other in everyone)
    return Advice("keep" if differ else "noise")


class DdpAdvice(NamedTuple):
    """`size` is None for the default. The gain of half the rounds lies from `low` to `high`."""

    size: int | None
    gain: float
    low: float
    high: float
    fastest: int  # The size that those three figures are of, also if the default is kept.


def advise_ddp(default: Timing, sizes: Mapping[int, Timing]) -> DdpAdvice:
    """The size that gains most, if it wins three rounds in four, and by enough to matter."""
    fastest = max(sizes, key=lambda size: speedup(sizes[size], default))
    gains = [theirs / own for own, theirs in zip(sizes[fastest].samples, default.samples)]
    low, gain, high = statistics.quantiles(gains, n=4, method="inclusive")
    worthwhile = gain > 1 + _LEAST_DDP_GAIN and low > 1
    return DdpAdvice(fastest if worthwhile else None, gain, low, high, fastest)
