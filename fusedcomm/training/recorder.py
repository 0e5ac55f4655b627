"""Times the first steps, on the device's own clock, and turns them into a profile."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

import torch

from ..errors import DeadlineError
from ..planning.profile import Parameter
from ..transport.streams import Moment
from .params import Param


class Times(NamedTuple):
    parameters: tuple[Parameter, ...]
    forward: float
    backward: float
    optimizer: float


class Recorder:
    """Marks are ("forward" | "turn" | "end", None), or ("use" | "ready", param)."""

    def __init__(self, device: torch.device) -> None:
        self.steps: list[list[tuple[Moment, str, Param | None]]] = []
        self._device = device
        self._marks: list[tuple[Moment, str, Param | None]] = []
        self._optimizer: dict[int, list[tuple[Moment, Moment]]] = defaultdict(list)

    def mark(self, kind: str, *params: Param) -> None:
        moment = Moment(self._device)
        if kind == "forward":
            self._marks = []  # Of several passes in a step, the last is the one that sends.
        self._marks += [(moment, kind, param) for param in params or [None]]
        if kind == "end":
            self.steps.append(self._marks)
            self._marks = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent waiting for the link is not compute."""
        self.mark("pause")
        yield
        self.mark("resume")

    @contextmanager
    def stepping(self) -> Iterator[None]:
        began = Moment(self._device)
        yield
        self._optimizer[len(self.steps)].append((began, Moment(self._device)))

    def wait(self, timeout: float) -> None:
        """Until the device has passed every mark."""
        moments = [mark[0] for step in self.steps for mark in step]
        moments += [each for spans in self._optimizer.values() for span in spans for each in span]
        deadline = time.monotonic() + timeout
        while not all(moment.passed() for moment in moments):
            if time.monotonic() > deadline:
                raise DeadlineError(f"{self._device} did not finish a step in {timeout:g} s")
            time.sleep(0.001)

    def times(self, params: list[Param]) -> Times:
        """Those of the fastest step but the first: warming up and noise only ever add time."""
        step = min(
            map(_resolve, self.steps[1:] or self.steps),
            key=lambda each: each.get(("forward", None), 0.0) + each["end", None],
        )

        def seen(kind: str, param: Param | None, otherwise: float) -> float:
            return step.get((kind, param), otherwise)

        forward, backward = seen("forward", None, 0.0), step["end", None]
        ready = {param: min(seen("ready", param, backward), backward) for param in params}
        layers = self._layers_used() or _layers_mirrored(self.steps[-1])
        order = sorted(params, key=lambda param: layers.get(param, (len(params), -1)))
        # Backward mirrors forward: a gradient is complete when its first use has been reached.
        mirrored = {s: forward * (1 - ready[s] / backward) if backward else 0.0 for s in layers}
        needed = accumulate((seen("first", s, mirrored.get(s, forward)) for s in order), max)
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
        spent = [
            sum(end.seconds_since(began) for began, end in spans)
            for spans in self._optimizer.values()
        ]
        return Times(parameters, forward, backward, min(spent, default=0.0))

    def _layers_used(self) -> dict[Param, tuple[int, int]]:
        """Position and layer, where uses were seen: a layer is what one call used first."""
        layers: dict[Param, tuple[int, int]] = {}
        calls: dict[Moment, int] = {}
        for moment, kind, param in self.steps[-1]:
            if kind == "use" and param is not None and param not in layers:
                layers[param] = len(layers), calls.setdefault(moment, len(calls))
        return layers


def _layers_mirrored(step: list[tuple[Moment, str, Param | None]]) -> dict[Param, tuple[int, int]]:
    """Position and layer, from the order in which gradients were completed."""
    layers: dict[Param, tuple[int, int]] = {}
    layer, module = -1, None
    for _, kind, param in reversed(step):
        if kind == "ready" and param is not None and param not in layers:
            layer, module = layer + (param.module != module), param.module
            layers[param] = len(layers), layer
    return layers


def _resolve(step: list[tuple[Moment, str, Param | None]]) -> dict[tuple[str, Param | None], float]:
    """Seconds into its own pass for each mark."""
    times: dict[tuple[str, Param | None], float] = {}
    now, before = 0.0, step[0][0]
    # Submodules that the program calls after the model, as for its loss, continue the pass.
    turn = max((at for at, mark in enumerate(step) if mark[1] == "turn"), default=None)
    for at, (moment, kind, param) in enumerate(step):
        if kind != "resume":
            now += max(moment.seconds_since(before), 0.0)
        before = moment
        if at == turn:
            times["forward", None], now = now, 0.0
        elif kind == "use":
            times["last" if ("first", param) in times else "first", param] = now
        elif kind in ("ready", "end"):
            times[kind, param] = now
    return times
