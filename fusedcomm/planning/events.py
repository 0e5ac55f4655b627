"""The order in which compute takes up and lets go of parameters.

Operations are launched by the training thread at *events*, so which one is launched where, and what
is whole at any time, follows from the order of events alone. Speeds only decide how long compute
waits. That is why the rules can be checked without a link.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from .operation import REDUCTIONS, Operation
from .profile import Parameter


class Walk(NamedTuple):
    """`order` lists the operations as launched; `at` and `due` follow that order.

    `at` is the event of the launch, and `due` the one at which compute waits for the result. If a
    rule is broken, `at` stops short of the operation that breaks it.
    """

    order: list[int]
    at: list[int]
    due: list[int]
    peak_bytes: int


class Events:
    """Events are numbered through both passes, and `turn` is the first of backward.

    At an event, parameters are freed, then operations are launched, then compute waits. Each of
    `need`, `release`, `reneed` and `ready` gives an event per parameter. `times` are seconds into
    the event's own pass. The last event is the end of backward. Only parameters that are placed
    "parameters" count in `nbytes`: the others are always whole.
    """

    def __init__(
        self, parameters: Sequence[Parameter], placements: Sequence[str] | None = None
    ) -> None:
        self.parameters = parameters
        self.placements = placements or ("parameters",) * len(parameters)
        self.nbytes = [
            p.nbytes * (how == "parameters") for p, how in zip(parameters, self.placements)
        ]
        self.layers = _layers(parameters)
        self.turn = len(self.layers)
        self.times = list(accumulate((parameters[run[0]].needed for run in self.layers), max))
        self._lay_out_forward()
        self._lay_out_backward()
        self.end = len(self.times) - 1

    def _lay_out_forward(self) -> None:
        spans: dict[int, tuple[int, int]] = {}  # A layer's parameters need not be neighbours.
        for event, run in enumerate(self.layers):
            layer = self.parameters[run[0]].layer
            spans[layer] = (spans.get(layer, (event,))[0], event)
        self.need: list[int] = []
        self.release: list[int] = []
        for event, run in enumerate(self.layers):
            for p in (self.parameters[index] for index in run):
                first, last = spans[p.layer] if p.layer >= 0 else (event, event)
                if p.released is not None and p.released > p.needed:
                    last = max(last, bisect_right(self.times, p.released) - 1)
                self.need.append(first)
                self.release.append(last + 1)

    def _lay_out_backward(self) -> None:
        """Backward meets the layers in reverse, though a gradient may be completed much later."""
        ends = self._layer_ends()
        completed: list[list[tuple[float, int]]] = [[] for _ in ends]
        for index, p in enumerate(self.parameters):
            step = self.turn - 1 - self.need[index]
            if p.trainable:
                step = min(max(step, bisect_left(ends, p.ready)), self.turn - 1)
            completed[step].append((p.ready if p.trainable else ends[step], index))
        starts = []
        self.ready = [0] * len(self.parameters)
        now = 0.0
        for end, finished in zip(ends, completed):
            starts.append(len(self.times))
            self.times.append(now)
            for time, index in sorted(finished):
                if time > now or len(self.times) == starts[-1] + 1:
                    now = max(now, time)
                    self.times.append(now)
                self.ready[index] = len(self.times) - 1
            now = max(now, end)
        self.times.append(now)
        self.reneed = [starts[self.turn - release] for release in self.release]

    def _layer_ends(self) -> list[float]:
        """When backward leaves each layer, last layer first.

        A gradient that is completed after one of an earlier layer says nothing about that.
        """
        ends = []
        earlier = inf
        for run in self.layers:
            own = [self.parameters[index] for index in run]
            trained = [p.ready for p in own if p.trainable]
            readies = trained or [p.ready for p in own]
            ends.append(max((ready for ready in readies if ready <= earlier), default=0.0))
            earlier = min([earlier, *trained])
        return list(accumulate(reversed(ends), max))

    def floor(self, kept: Collection[int] = ()) -> list[int]:
        """Whole bytes at each event if nothing is fetched early, and `kept` are not regathered."""
        change = [0] * len(self.times)
        for index, nbytes in enumerate(self.nbytes):
            change[self.need[index]] += nbytes
            change[self.ready[index]] -= nbytes
            if index not in kept:
                change[self.release[index]] -= nbytes
                change[self.reneed[index]] += nbytes
        return list(accumulate(change))

    def walk(self, operations: Sequence[Operation], limit: int | None) -> Walk:
        """Launch a plan as the runtime does, but for the gathers that step() launches."""
        order = [
            number
            for number, (kind, parts) in enumerate(operations)
            if kind == "gather" and self.nbytes[parts[0][0]]
        ]
        order += [number for number, (kind, _) in enumerate(operations) if kind != "gather"]
        earliest, due, new, freed = self._demands([operations[k] for k in order])
        # Launches keep their order, so needing one operation forces all before it.
        forced = list(accumulate(reversed(due), min))[::-1]
        room = inf if limit is None else limit
        at: list[int] = []
        event = alive = peak = 0
        for first, last, nbytes in zip(earliest, forced, new):
            while event < last and (event < first or alive + nbytes > room):
                event += 1
                alive -= freed[event]
            if event < first:
                break
            alive += nbytes
            if alive > peak:
                peak = alive
                if peak > room:
                    break
            at.append(event)
        return Walk(order, at, due, peak)

    def _demands(
        self, operations: Sequence[Operation]
    ) -> tuple[list[int], list[int], list[int], list[int]]:
        """Per operation: its earliest event, its due event and its new bytes. Then bytes freed."""
        earliest, due, new = [], [], []
        freed = [0] * len(self.times)
        gathered: set[int] = set()
        regathered: set[int] = set()
        for kind, parts in operations:
            indices = [part[0] for part in parts]
            if kind in REDUCTIONS:
                earliest.append(max(map(self.ready.__getitem__, indices)))
                due.append(self.end)
                new.append(0)
                continue
            if kind == "gather":
                first, seen, needs, frees = 0, gathered, self.need, self.ready
            else:
                first, seen, needs, frees = self.turn, regathered, self.reneed, self.release
            nbytes = 0
            for index in indices:
                if index not in seen:
                    seen.add(index)
                    nbytes += self.nbytes[index]
                    freed[frees[index]] += self.nbytes[index]
            earliest.append(first)
            due.append(min(map(needs.__getitem__, indices)))
            new.append(nbytes)
        return earliest, due, new, freed


def _layers(parameters: Sequence[Parameter]) -> list[list[int]]:
    runs: list[list[int]] = []
    for index, p in enumerate(parameters):
        if index and p.layer >= 0 and p.layer == parameters[index - 1].layer:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs
