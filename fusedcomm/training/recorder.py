"""Times the first steps, on the device's own clock, and turns them into a profile."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, groupby
from statistics import mean, median_low
from typing import NamedTuple

import torch

from .. import _torch
from ..errors import DeadlineError
from ..planning.profile import Parameter
from ..transport.streams import Moment
from .params import Param

_Mark = tuple[Moment, str, Param | None]


class Times(NamedTuple):
    parameters: tuple[Parameter, ...]
    forward: float
    backward: float
    optimizer: float
    other: float = 0.0


class Recorder:
    """Marks are ("forward" | "turn" | "end", None), or ("use" | "enter" | "ready", param).

    "enter" has all the parameters of a compiled module, which needs them at once. "received"
    follows "end", once the gradients are there.
    """

    def __init__(self, device: torch.device) -> None:
        self.steps: list[list[_Mark]] = []
        self._device = device
        self._marks: list[_Mark] = []
        self._gaps: dict[int, list[_Mark]] = {}  # From one step's gradients to the next step.
        self._compiling: dict[Moment, float] = {}  # The seconds spent on that, up to each.
        self._optimizer: dict[int, list[tuple[Moment, Moment]]] = defaultdict(list)

    def mark(self, kind: str, *params: Param) -> None:
        moment = self._now()
        if kind == "forward" and self._marks and self._marks[0][1] == "received":
            self._gaps[len(self.steps)] = [*self._marks, (moment, "end", None)]
        if kind in ("forward", "received"):
            self._marks = []  # Of several passes in a step, the last is the one that sends.
        self._marks += [(moment, kind, param) for param in params or [None]]
        if kind == "end":
            self.steps.append([mark for mark in self._marks if mark[1] != "received"])
            self._marks = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent waiting for the link is not compute."""
        self.mark("pause")
        yield
        self.mark("resume")

    @contextmanager
    def stepping(self) -> Iterator[None]:
        began = self._now()
        yield
        self._optimizer[len(self.steps)].append((began, self._now()))

    def wait(self, timeout: float) -> None:
        """Until the device has passed every mark."""
        moments = [mark[0] for step in (*self.steps, *self._gaps.values()) for mark in step]
        moments += [each for spans in self._optimizer.values() for span in spans for each in span]
        deadline = time.monotonic() + timeout
        while not all(moment.passed() for moment in moments):
            if time.monotonic() > deadline:
                raise DeadlineError(f"{self._device} did not finish a step in {timeout:g} s")
            time.sleep(0.001)

    def times(self, params: list[Param]) -> Times:
        """Those of the fastest step but the first, stretched to the mean of the fastest two.

        One that has compiled something counts only if all have, and then less the time for that.
        """
        steps = self.steps[1:] or self.steps
        steady = [s for s in steps if self._compiling[s[0][0]] == self._compiling[s[-1][0]]]
        resolved = sorted(map(self._resolve, steady or steps), key=_length)
        scale = mean(map(_length, resolved[:2])) / (_length(resolved[0]) or 1.0)
        step = {mark: seconds * scale for mark, seconds in resolved[0].items()}

        def seen(kind: str, param: Param | None, otherwise: float) -> float:
            return step.get((kind, param), otherwise)

        forward, backward = seen("forward", None, 0.0), step["end", None]
        ready = {param: min(seen("ready", param, backward), backward) for param in params}
        layers = _layers(self.steps[-1])
        order = sorted(params, key=lambda param: layers.get(param, (len(params), -1)))
        # Backward mirrors forward: a gradient is complete when its first use has been reached.
        mirrored = {s: forward * (1 - ready[s] / backward) if backward else 0.0 for s in layers}
        firsts = (seen("first", s, seen("enter", s, mirrored.get(s, forward))) for s in order)
        needed = accumulate(firsts, max)
        parameters = tuple(
            Parameter(
                param.name,
                param.numel,
                param.dtype_name,
                param.dtype.itemsize,
                needed=first,
                ready=ready[param],
                layer=layers.get(param, (0, -1))[1],
                trainable=param.trainable,
                released=seen("last", param, 0.0) or None,
            )
            for param, first in zip(order, needed)
        )
        spent = {
            number: sum(self._between(began, end) for began, end in spans)
            for number, spans in self._optimizer.items()
        }
        others = [
            max(self._resolve(gap)["end", None] - spent.get(number, 0.0), 0.0)
            for number, gap in self._gaps.items()
        ]
        optimizer = median_low(spent.values() or [0.0])
        return Times(parameters, forward, backward, optimizer, min(others, default=0.0))

    def _now(self) -> Moment:
        moment = Moment(self._device)
        self._compiling[moment] = _torch.seconds_compiling()
        return moment

    def _between(self, began: Moment, end: Moment) -> float:
        compiling = max(self._compiling[end] - self._compiling[began], 0.0)
        return max(end.seconds_since(began) - compiling, 0.0)

    def _resolve(self, step: list[_Mark]) -> dict[tuple[str, Param | None], float]:
        """Seconds into its own pass for each mark."""
        times: dict[tuple[str, Param | None], float] = {}
        now, before = 0.0, step[0][0]
        # Submodules that the program calls after the model, as for its loss, continue the pass.
        turn = max((at for at, mark in enumerate(step) if mark[1] == "turn"), default=None)
        for at, (moment, kind, param) in enumerate(step):
            if kind != "resume":
                now += self._between(before, moment)
            before = moment
            if at == turn:
                times["forward", None], now = now, 0.0
            elif kind == "use":
                times["last" if ("first", param) in times else "first", param] = now
            elif kind == "enter" and turn is not None and at < turn:
                times.setdefault((kind, param), now)
            elif kind in ("ready", "end"):
                times[kind, param] = now
        return times


def _length(times: dict[tuple[str, Param | None], float]) -> float:
    return times.get(("forward", None), 0.0) + times["end", None]


def _layers(step: list[_Mark]) -> dict[Param, tuple[int, int]]:
    """The position and the layer of each parameter.

    Where uses were seen, a layer is what one call used first. Otherwise it is what one module
    holds, and the order is that in which gradients were completed, reversed. A compiled module is
    one layer either way, with that order inside it.
    """
    mirrored = dict.fromkeys(p for _, kind, p in reversed(step) if kind == "ready" and p)
    places = {param: at for at, param in enumerate(mirrored)}
    calls: dict[Param, Moment] = {}
    regions: dict[Param, Moment] = {}
    for moment, kind, param in step:
        if param is not None and kind in ("use", "enter"):
            calls.setdefault(param, moment)
        if param is not None and kind == "enter":
            regions.setdefault(param, moment)
    used = any(kind == "use" for _, kind, _ in step)
    seen = calls if used else [*places, *regions]
    keys = {p: regions.get(p, calls[p] if used else p.module) for p in seen}
    starts: dict[object, int] = {}
    ranks = {
        param: (starts.setdefault(key, at), places.get(param, at)) if param in regions else (at, 0)
        for at, (param, key) in enumerate(keys.items())
    }
    order = sorted(ranks, key=ranks.__getitem__)
    runs = enumerate(groupby(order, keys.get))
    numbered = [(param, layer) for layer, (_, run) in runs for param in run]
    return {param: (at, layer) for at, (param, layer) in enumerate(numbered)}
