"""Times steps, and how much of each the program spends waiting for transfers or barriers.

On a GPU it is the stream that waits, so the times come from events. They are read only when asked
for: a step synchronises nothing. Events cost the host time, so there only some steps have them.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch

from ..errors import DeadlineError
from ..transport import streams
from ..transport.streams import Moment

WINDOW = 100  # The latest steps, of which those that were timed are kept.
_GPU_STEPS_APART = 7  # A prime, so as not to fall in with a period of the loop.
_MOST_WAITS = 10_000  # A step with more is a long evaluation, and is not timed.
_NOT_TIMED = contextlib.nullcontext()


class Times(NamedTuple):
    step: int
    seconds: float
    waiting: float


class _Step(NamedTuple):
    number: int
    began: Moment
    waits: list[tuple[Moment, Moment]]


class Meter:
    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._open: _Step | None = None
        self._ended: deque[tuple[_Step, Moment]] = deque()
        self._first: int | None = None

    def restart(self) -> None:
        """Forget the steps so far, and the one under way."""
        self._open = self._first = None
        self._ended.clear()

    def skip(self) -> None:
        """Leave out the step under way."""
        self._open = None

    def begin(self, number: int, device: torch.device) -> None:
        """The step before it ends here, on the current stream."""
        self._device, earlier, self._open = device, self._open, None
        if self._first is None:
            self._first = number
        due = streams.runtime(device) is None or not (number - self._first) % _GPU_STEPS_APART
        if earlier is None and not due:
            return
        now = Moment(device)
        if earlier is not None:
            self._ended.append((earlier, now))
            while self._ended[0][0].number < number - WINDOW:
                self._ended.popleft()
        if due:
            self._open = _Step(number, now, [])

    def waiting(self) -> AbstractContextManager[None]:
        """In this block the host, or the current stream, waits for other ranks."""
        step = self._open
        return _NOT_TIMED if step is None or streams.capturing() else self._timed(step)

    def read(self, timeout: float) -> list[Times]:
        """The host waits until the device has finished those steps."""
        times = []
        for step, ended in list(self._ended):
            moments = step.began, ended, *(each for wait in step.waits for each in wait)
            if not all(each.wait(timeout) for each in moments):
                raise DeadlineError(f"{self._device} did not finish a step in {timeout:g} s")
            seconds = ended.seconds_since(step.began)
            waiting = sum(stop.seconds_since(start) for start, stop in step.waits)
            times.append(Times(step.number, seconds, min(waiting, seconds)))
        return times

    @contextlib.contextmanager
    def _timed(self, step: _Step) -> Iterator[None]:
        start = Moment(self._device)
        yield
        step.waits.append((start, Moment(self._device)))
        if len(step.waits) > _MOST_WAITS:
            self.skip()
