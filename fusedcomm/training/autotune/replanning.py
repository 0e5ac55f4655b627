"""What the loop does from step to step, and whether the plan still suits it.

Note [Wishes]
Each rank sees only its own loop and its own clock, so none acts on what it sees. It puts a wish in
the stamp of `agreement.py`, and all ranks act on the sum of those, a fixed number of steps later.
"""

import math
import statistics
from collections import deque
from collections.abc import Collection

import torch

from ...transport.streams import Moment

NEW_NORMS, KEEP_NORMS, NEW_PACE = 1, 2, 4

_HABIT_STEPS = 2  # A norm that is asked for this often in a row is a habit,
_LAPSE_STEPS = 32  # until it has not been for this long.
# The step's time is its median over a window. It has changed for good once it is off by this factor
# for two windows and for this long. Every new plan doubles the spans that the next one takes.
_WINDOW, _OFF, _LASTING_SECONDS = 16, 1.25, 10.0


class Habits:
    def __init__(self, device: torch.device) -> None:
        self.lazy = False  # Whether the loop has been seen to make the calls of `grad_calls.py`.
        self.passes = 1  # Backward passes in the last step.
        self.asked: set[float] = set()  # The orders of replicated gradients' norms in this step.
        self.tame = False  # Whether it has made such a call,
        self.spoiled = False  # and whether it has done something that needs their elements.
        self._device = device
        self._begun = self._without_norms = 0
        self._streaks: dict[float, int] = {}
        self._patience = 1
        self._ends: deque[Moment] = deque()
        self.restart()

    def ask(self, *orders: float) -> None:
        """It makes such a call, which needs those norms."""
        self.lazy = self.tame = True
        self.asked.update(orders)

    def spoil(self) -> None:
        self.spoiled = True

    def begin_backward(self) -> None:
        self._begun += 1

    def end_backward(self) -> None:
        """Of one that sends. It closes the account of what followed the one before."""
        asked = set() if self.spoiled else self.asked
        self._streaks = {order: self._streaks.get(order, 0) + 1 for order in asked}
        self._without_norms = 0 if asked else self._without_norms + 1
        self.asked, self.tame, self.spoiled = set(), False, False
        self.passes, self._begun = max(self._begun, 1), 0

    def orders(self, steps: int = _HABIT_STEPS) -> list[float]:
        return sorted(order for order, streak in self._streaks.items() if streak >= steps)

    def restart(self, replanned: bool = False) -> None:
        """A plan begins."""
        self._patience *= 1 + replanned
        self._ends.clear()
        self._periods: list[float] = []
        self._usual: float | None = None
        self._off: list[float] = []  # The medians of the last windows that were all off one way.

    def wishes(self, planned: Collection[float]) -> int:
        """Once in each step of a plan, which has the norms of those orders."""
        new = not set(self.orders(_HABIT_STEPS * self._patience)).issubset(planned)
        keep = self._without_norms < _LAPSE_STEPS * self._patience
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
