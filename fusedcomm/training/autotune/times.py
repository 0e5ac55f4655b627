"""Turns the recorded marks of the first steps into the times that a profile has."""

from itertools import accumulate, groupby
from statistics import mean, median_low
from typing import NamedTuple

from ...planning.profile import Parameter
from ...transport.streams import Moment
from ..params.param import Param
from ..schedule.recorder import Mark, Recorder

_Seconds = dict[tuple[str, Param | None], float]  # Into its own pass, for each kind of mark.


class Times(NamedTuple):
    parameters: tuple[Parameter, ...]
    forward: float
    backward: float
    optimizer: float
    other: float = 0.0


def measured(recorder: Recorder, params: list[Param]) -> Times:
    """The times of the fastest step but the first, stretched to the mean of the fastest two.

    One that has compiled something counts only if all have, and then less the time for that.
    """
    steps = recorder.steps[1:] or recorder.steps
    steady = [s for s in steps if s[0][0].compiling == s[-1][0].compiling]
    resolved = sorted(map(_resolve, steady or steps), key=_length)
    scale = mean(map(_length, resolved[:2])) / (_length(resolved[0]) or 1.0)
    step = {mark: seconds * scale for mark, seconds in resolved[0].items()}
    spent = {
        number: sum(end.computed_since(began) for began, end in spans)
        for number, spans in recorder.optimizer_spans.items()
    }
    others = [
        max(_resolve(gap)["end", None] - spent.get(number, 0.0), 0.0)
        for number, gap in recorder.gaps.items()
    ]
    optimizer = median_low(spent.values() or [0.0])
    return _profiled(recorder, step, params, optimizer, min(others, default=0.0))


def by_shape(recorder: Recorder, params: list[Param], seconds_per_element: float) -> Times:
    """Times from no clock: the last step's order, with each weight as slow as it is large."""
    marks, total = recorder.steps[-1], sum(param.numel for param in params)
    step: _Seconds = {("forward", None): total, ("end", None): 2 * total}
    forward = backward = 0
    for _, call in groupby(marks, key=lambda mark: mark[0]):
        began = forward
        for _, kind, param in call:
            if param is None:
                continue
            if kind == "ready":
                backward += 2 * param.numel * (("ready", param) not in step)
                step["ready", param] = backward
            elif not backward:
                known = ("first", param) in step or ("enter", param) in step
                forward += param.numel * (not known)
                again = ("first", param) in step
                key = "enter" if kind == "enter" else "last" if again else "first"
                step[key, param] = step.get((key, param), began) if key == "enter" else began
    step = {mark: elements * seconds_per_element for mark, elements in step.items()}
    return _profiled(recorder, step, params, total * seconds_per_element / 4, 0.0)


def _profiled(
    recorder: Recorder, step: _Seconds, params: list[Param], optimizer: float, other: float
) -> Times:
    def seen(kind: str, param: Param | None, otherwise: float) -> float:
        return step.get((kind, param), otherwise)

    forward, backward = seen("forward", None, 0.0), step["end", None]
    ready = {param: min(seen("ready", param, backward), backward) for param in params}
    layers = _layers(recorder.steps[-1])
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
    return Times(parameters, forward, backward, optimizer, other)


def _resolve(step: list[Mark]) -> _Seconds:
    times: _Seconds = {}
    now, before = 0.0, step[0][0]
    # Submodules that the program calls after the model, as for its loss, continue the pass.
    turn = max((at for at, mark in enumerate(step) if mark[1] == "turn"), default=None)
    for at, (moment, kind, param) in enumerate(step):
        if kind != "resume":
            now += moment.computed_since(before)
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


def _length(times: _Seconds) -> float:
    return times.get(("forward", None), 0.0) + times["end", None]


def _layers(step: list[Mark]) -> dict[Param, tuple[int, int]]:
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
