"""Times a few steps under one plan, on the device's own clock."""

import statistics
from itertools import pairwise
from typing import NamedTuple

import torch

from ...errors import DeadlineError
from ...transport.streams import Moment

_TIMED_STEPS = 3  # After one that is left out, since it allocates the plan's buffers.
_CLEARLY, _LEAST_SECONDS = 0.97, 0.0002


class Pace(NamedTuple):
    """Seconds for a step."""

    least: float
    median: float

    def beats(self, other: "Pace") -> bool:
        """By more than noise would."""
        return all(own < min(_CLEARLY * its, its - _LEAST_SECONDS) for own, its in zip(self, other))


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ends: list[Moment] = []

    def lap(self, timeout: float) -> Pace | None:
        """Call it at one point of each step. Once it has seen enough, it waits for the device."""
        self._ends.append(last := Moment(self._device))
        if len(self._ends) <= _TIMED_STEPS:
            return None
        if not last.wait(timeout):
            raise DeadlineError(f"{self._device} did not finish a step in {timeout:g} s")
        periods = [end.seconds_since(start) for start, end in pairwise(self._ends)]
        return Pace(min(periods), statistics.median(periods))
