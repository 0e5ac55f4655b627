"""Marks moments in the observed steps, on the device's own clock."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from ... import _torch
from ...errors import DeadlineError
from ...transport.streams import Moment
from ..params.param import Param

_UNTIMED = nullcontext()


class TimedMoment(Moment):
    """A moment that also knows how long torch.compile has taken so far."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.compiling = _torch.seconds_compiling()

    def computed_since(self, earlier: "TimedMoment") -> float:
        compiling = max(self.compiling - earlier.compiling, 0.0)
        return max(self.seconds_since(earlier) - compiling, 0.0)


Mark = tuple[TimedMoment, str, Param | None]


class Recorder:
    """Marks are ("forward" | "turn" | "end", None), or ("use" | "enter" | "ready", param).

    "enter" has all the parameters of a compiled module, which needs them at once. "received"
    follows "end", once the gradients are there. Call `mark` only while `recording`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.reset(recording=False)

    def reset(self, recording: bool) -> None:
        self.recording = recording
        self.steps: list[list[Mark]] = []
        self.gaps: dict[int, list[Mark]] = {}  # From one step's gradients to the next step.
        self.optimizer_spans: dict[int, list[tuple[TimedMoment, TimedMoment]]] = defaultdict(list)
        self._marks: list[Mark] = []

    def mark(self, kind: str, *params: Param) -> None:
        moment = TimedMoment(self._device)
        if kind == "forward" and self._marks and self._marks[0][1] == "received":
            self.gaps[len(self.steps)] = [*self._marks, (moment, "end", None)]
        if kind in ("forward", "received"):
            self._marks = []  # Of several passes in a step, the last is the one that sends.
        self._marks += [(moment, kind, param) for param in params or [None]]
        if kind == "end":
            self.steps.append([mark for mark in self._marks if mark[1] != "received"])
            self._marks = []

    def paused(self) -> AbstractContextManager[None]:
        """Around a wait for the link, which is not compute."""
        return self._paused() if self.recording else _UNTIMED

    def stepping(self) -> AbstractContextManager[None]:
        """Around the optimizer's own work."""
        return self._stepping() if self.recording else _UNTIMED

    @contextmanager
    def left_out(self) -> Iterator[None]:
        """For a call that no backward follows. Any number of those may come before a step."""
        marks, self._marks = self._marks, []
        try:
            yield
        finally:
            self._marks = marks

    def wait(self, timeout: float) -> None:
        """Until the device has passed every mark."""
        moments = [mark[0] for step in (*self.steps, *self.gaps.values()) for mark in step]
        moments += [
            each for spans in self.optimizer_spans.values() for span in spans for each in span
        ]
        deadline = time.monotonic() + timeout
        while not all(moment.passed() for moment in moments):
            if time.monotonic() > deadline:
                raise DeadlineError(f"{self._device} did not finish a step in {timeout:g} s")
            time.sleep(0.001)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.mark("pause")
        yield
        self.mark("resume")

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        began = TimedMoment(self._device)
        yield
        self.optimizer_spans[len(self.steps)].append((began, TimedMoment(self._device)))
