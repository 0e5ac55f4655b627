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
from .slots import Slot


class Times(NamedTuple):
    parameters: tuple[Parameter, ...]
    forward: float
    backward: float
    optimizer: float


class Recorder:
    """Marks are ("forward" | "turn" | "end", None), or ("use" | "ready", slot)."""

    def __init__(self, device: torch.device) -> None:
        self.steps: list[list[tuple[Moment, str, Slot | None]]] = []
        self._device = device
        self._marks: list[tuple[Moment, str, Slot | None]] = []
        self._optimizer: dict[int, list[tuple[Moment, Moment]]] = defaultdict(list)

    def mark(self, kind: str, *slots: Slot) -> None:
        moment = Moment(self._device)
        if kind == "forward":
            self._marks = []  # Of several passes in a step, the last is the one that sends.
        self._marks += [(moment, kind, slot) for slot in slots or [None]]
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

    def times(self, slots: list[Slot]) -> Times:
        """Those of the fastest step but the first: warming up and noise only ever add time."""
        step = min(
            map(_resolve, self.steps[1:] or self.steps),
            key=lambda each: each.get(("forward", None), 0.0) + each["end", None],
        )

        def seen(kind: str, slot: Slot | None, otherwise: float) -> float:
            return step.get((kind, slot), otherwise)

        forward, backward = seen("forward", None, 0.0), step["end", None]
        ready = {slot: min(seen("ready", slot, backward), backward) for slot in slots}
        layers = self._layers_used() or _layers_mirrored(self.steps[-1])
        order = sorted(slots, key=lambda slot: layers.get(slot, (len(slots), -1)))
        # Backward mirrors forward: a gradient is complete when its first use has been reached.
        mirrored = {s: forward * (1 - ready[s] / backward) if backward else 0.0 for s in layers}
        needed = accumulate((seen("first", s, mirrored.get(s, forward)) for s in order), max)
        parameters = tuple(
            Parameter(
                slot.name,
                slot.numel,
                slot.dtype_name,
                slot.dtype.itemsize,
                needed=first,
                ready=ready[slot],
                layer=layers.get(slot, (0, -1))[1],
                trainable=slot.trainable,
                released=seen("last", slot, 0.0) or None,
            )
            for slot, first in zip(order, needed)
        )
        spent = [
            sum(end.seconds_since(began) for began, end in spans)
            for spans in self._optimizer.values()
        ]
        return Times(parameters, forward, backward, min(spent, default=0.0))

    def _layers_used(self) -> dict[Slot, tuple[int, int]]:
        """Position and layer, where uses were seen: a layer is what one call used first."""
        layers: dict[Slot, tuple[int, int]] = {}
        calls: dict[Moment, int] = {}
        for moment, kind, slot in self.steps[-1]:
            if kind == "use" and slot is not None and slot not in layers:
                layers[slot] = len(layers), calls.setdefault(moment, len(calls))
        return layers


def _layers_mirrored(step: list[tuple[Moment, str, Slot | None]]) -> dict[Slot, tuple[int, int]]:
    """Position and layer, from the order in which gradients were completed."""
    layers: dict[Slot, tuple[int, int]] = {}
    layer, module = -1, None
    for _, kind, slot in reversed(step):
        if kind == "ready" and slot is not None and slot not in layers:
            layer, module = layer + (slot.module != module), slot.module
            layers[slot] = len(layers), layer
    return layers


def _resolve(step: list[tuple[Moment, str, Slot | None]]) -> dict[tuple[str, Slot | None], float]:
    """Seconds into its own pass for each mark."""
    times: dict[tuple[str, Slot | None], float] = {}
    now, before = 0.0, step[0][0]
    for moment, kind, slot in step:
        if kind != "resume":
            now += max(moment.seconds_since(before), 0.0)
        before = moment
        if kind == "turn":
            times["forward", None], now = now, 0.0
        elif kind == "use":
            times["last" if ("first", slot) in times else "first", slot] = now
        elif kind in ("ready", "end"):
            times[kind, slot] = now
    return times
