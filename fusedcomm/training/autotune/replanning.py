"""Tells whether the plan still suits the loop and the machine.

Note [Votes]
Each rank sees only its own loop and its own clock, so none acts on what it sees. It puts a vote in
its fingerprint, and all ranks act on the sum of those, a fixed number of steps later.
"""

import math
import statistics
from collections import deque
from collections.abc import Collection

import torch

from ...transport.streams import Moment
from ..grads.usage import HABIT_STEPS, GradUsage

NEW_NORMS, KEEP_NORMS, NEW_PACE = 1, 2, 4

_LAPSE_STEPS = 32  # A norm is no habit any more once it has not been asked for this long.
# The step's time is its median over a window. It has changed for good once it is off by this factor
# for two windows and for this long. Every new plan doubles the spans that the next one takes.
_WINDOW, _OFF, _LASTING_SECONDS = 16, 1.25, 10.0


class Voter:
    """This rank's opinion of the plan. See Note [Votes]."""

    def __init__(self, usage: GradUsage, device: torch.device) -> None:
        self._usage, self._device = usage, device
        self._patience = 1
        self._ends: deque[Moment] = deque()
        self.restart()

    def restart(self, replanned: bool = False) -> None:
        """A plan begins."""
        self._patience *= 1 + replanned
        self._ends.clear()
        self._periods: list[float] = []
        self._usual: float | None = None
        self._off: list[float] = []  # The medians of the last windows that were all off one way.

    def votes(self, planned: Collection[float]) -> int:
        """Call it once in each step of a plan, which has the norms of those orders."""
        new = not set(self._usage.orders(HABIT_STEPS * self._patience)).issubset(planned)
        keep = self._usage.steps_without_norms < _LAPSE_STEPS * self._patience
        return NEW_NORMS * new | KEEP_NORMS * keep | NEW_PACE * self._pace_has_changed()

    def _pace_has_changed(self) -> bool:
        ends = self._ends
        ends.append(Moment(self._device))
        while len(ends) > 1 and ends[0].passed() and ends[1].passed():
            began = ends.popleft()
            self._periods.append(ends[0].seconds_since(began))
        if len(self._periods) >= _WINDOW:
            period, self._periods = max(statistics.median(self._periods), 1e-9), []
            self._usual = usual = self._usual or period
            if abs(math.log(period / usual)) < math.log(_OFF):
                self._off = []
            else:
                same_way = self._off and (self._off[0] > usual) == (period > usual)
                self._off = [*self._off, period] if same_way else [period]
        lasted = sum(self._off) * _WINDOW >= _LASTING_SECONDS * self._patience
        return lasted and len(self._off) >= 2 * self._patience
