"""Candidate orders for one kind of operation, on parameters that are always whole.

No result is due before backward ends, and by then every gradient is ready. So a good order has two
stretches. *Early* batches keep the link busy during backward with whatever is ready, most urgent
first. *Late* batches carry the rest in forward order, each as large as its deadline allows.
Without overlap everything is equally urgent and early. Gathers are all late.
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, inf
from typing import NamedTuple

from ..cost.machine import Machine
from ..operation import ALIGNMENT, Operation, ranges


class Recipe(NamedTuple):
    largest: float = 1 / 8  # The largest early batch, as a share of all bytes.
    largest_late: float = 1 / 4
    least: float = 2.0  # The smallest early batch, in fixed costs of an operation.
    horizon: float = 0.0  # When the early stretch ends, in backward passes after the last gradient.
    early_slack: float = 0.0  # Time given up for fewer batches, as a share of compute.
    late_slack: float = 0.0
    slowdown: float = 1.0  # Plan for a link that takes this many times as long.


_LARGEST = (1.0, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)
_SLACK = (0.0, 0.0003, 0.001, 0.003, 0.008)
_SLOWDOWN = (0.87, 1.0, 1.05, 1.15)
_CHOICES: dict[str, Sequence[float]] = {
    "largest": _LARGEST,
    "horizon": (-1.0, -0.5, -0.25, -0.12, -0.06, -0.03, -0.01, -0.003, 0.0, 0.01, 0.03, 0.1, 0.3),
    "least": (0.0, 2.0, 8.0, 32.0),
    "early_slack": (*_SLACK, 0.03, 0.1, 0.3),
    "largest_late": _LARGEST[:5],
    "late_slack": _SLACK,
    "slowdown": _SLOWDOWN,
}

_Piece = tuple[int, int]  # A parameter, and how many of its elements.


class _Batch(NamedTuple):
    release: float
    seconds: float
    pieces: list[_Piece]


class Builder:
    """Turns recipes into orders. Batches may mix dtypes until `ranges` takes them apart."""

    def __init__(self, machine: Machine, kind: str, most: float = inf) -> None:
        """A batch takes at most `most` bytes of weights."""
        self.machine, self.kind = machine, kind
        parameters, link = machine.parameters, machine.links[kind]
        indices = machine.members(kind, "none" if kind == "all_reduce" else "optimizer")
        windows = [machine.window(kind, index) for index in range(len(parameters))]
        self.release = [machine.times[at] for at, _ in windows]
        self.deadline = [machine.times[due] for _, due in windows]
        # Of two halves, only the first is ordered here.
        speed = link.bytes_per_second * (2 if kind == "all_reduce" and machine.halved else 1)
        self.rate = [machine.width(kind, i) / speed for i in range(len(windows))]
        self.numel = [p.numel for p in parameters]
        self.arrivals = sorted(indices, key=lambda index: (self.release[index], index))
        self.last = self.release[self.arrivals[-1]]
        self.total = sum(self.numel[index] * self.rate[index] for index in indices)
        self.most = most * self.total / sum(parameters[index].nbytes for index in indices)
        dtypes = len({parameters[index].dtype for index in indices})
        self.latency, self.launch = link.latency * dtypes, machine.profile.launch_seconds * dtypes
        self._divided: dict[tuple[float, ...], tuple[list[_Batch], list[_Piece]]] = {}

    @property
    def choices(self) -> dict[str, Sequence[float]]:
        if self.kind == "gather":
            return {"largest_late": _LARGEST, "late_slack": _SLACK, "slowdown": _SLOWDOWN}
        if self._overlaps():
            return _CHOICES
        return {"largest": _LARGEST, "early_slack": _SLACK, "slowdown": _SLOWDOWN}

    def build(self, recipe: Recipe) -> list[Operation]:
        scale, compute = recipe.slowdown, self.machine.compute
        cap, late_cap = (
            min(inf if share == 1 else share * self.total, self.most) * scale
            for share in (recipe.largest, recipe.largest_late)
        )
        key = (recipe.largest, recipe.least, recipe.horizon, scale)
        if key not in self._divided:
            self._divided[key] = self._divide(recipe, cap)
        atoms, rest = self._divided[key]
        free, early = self._early(atoms, cap, recipe.early_slack * compute, scale)
        pieces = [(i, count) for i, left in rest for count in self._cut(i, left, late_cap / scale)]
        late = self._late(pieces, free, len(early), late_cap, recipe.late_slack * compute, scale)
        return ranges(self.machine.parameters, self.kind, early + late)

    def _overlaps(self) -> bool:
        return self.kind == "all_reduce" and self.machine.overlap and not self.machine.halved

    def _divide(self, recipe: Recipe, cap: float) -> tuple[list[_Batch], list[_Piece]]:
        """The smallest early batches, and what is left of each parameter in forward order."""
        scale = recipe.slowdown
        early: list[_Batch] = []
        left = list(self.numel)
        if self._overlaps():
            early = self._dispatch(recipe, cap, left)
        elif self.kind != "gather":
            return [
                _Batch(self.release[index], count * self.rate[index] * scale, [(index, count)])
                for index in self.arrivals
                for count in self._cut(index, left[index], cap / scale)
            ], []
        return early, [(index, left[index]) for index in sorted(self.arrivals) if left[index]]

    def _cut(self, index: int, count: int, cap: float) -> list[int]:
        if count * self.rate[index] <= cap:
            return [count]
        size = ceil(count / ceil(count * self.rate[index] / cap) / ALIGNMENT) * ALIGNMENT
        return [min(size, count - start) for start in range(0, count, size)]

    def _dispatch(self, recipe: Recipe, cap: float, left: list[int]) -> list[_Batch]:
        """Whenever the link is free, fill a batch with the most urgent bytes. Lowers `left`."""
        scale, arrivals = recipe.slowdown, self.arrivals
        latency = self.latency * scale
        least = min(recipe.least * (latency + self.launch), cap)
        horizon = self.last + recipe.horizon * self.machine.profile.backward_seconds
        batches: list[_Batch] = []
        waiting: list[int] = []
        now = queued = 0.0  # The time is that of compute: each launch holds up both alike.
        arrived = 0
        while arrived < len(arrivals):
            index = arrivals[arrived]
            if self.release[index] <= now or not waiting or queued < least:
                now = max(now, self.release[index])
                queued += left[index] * self.rate[index] * scale
                heapq.heappush(waiting, index)
                arrived += 1
                continue
            batch = self._fill(waiting, left, min(cap, horizon - now - latency), scale)
            if not batch.pieces:
                break
            batches.append(batch)
            queued -= batch.seconds
            now = max(now + latency + batch.seconds - self.launch, batch.release)
        return batches

    def _fill(self, waiting: list[int], left: list[int], room: float, scale: float) -> _Batch:
        pieces = []
        release = seconds = 0.0
        while waiting and seconds < room:
            index = waiting[0]
            rate, count = self.rate[index] * scale, left[index]
            if seconds + count * rate > room:
                count = int((room - seconds) / rate) // ALIGNMENT * ALIGNMENT
                room = 0.0
            else:
                heapq.heappop(waiting)
            if count:
                pieces.append((index, count))
                left[index] -= count
                seconds += count * rate
                release = max(release, self.release[index])
        return _Batch(release, seconds, pieces)

    def _early(
        self, atoms: list[_Batch], cap: float, slack: float, scale: float
    ) -> tuple[float, list[list[_Piece]]]:
        """Join neighbours into the fewest batches that end within `slack` of the earliest end."""
        if not atoms:
            return 0.0, []
        latency = self.latency * scale
        releases = list(accumulate((atom.release for atom in atoms), max))
        sent = list(accumulate((atom.seconds for atom in atoms), initial=0.0))
        ideal = max(release + sent[-1] - before for release, before in zip(releases, sent))

        def join(allowance: float) -> tuple[float, list[int]]:
            """From the last batch back, each takes all that it can send by its deadline."""
            cuts, until = [len(atoms)], ideal + allowance
            while stop := cuts[-1]:
                room = min(cap, until - releases[stop - 1])
                cuts.append(min(bisect_left(sent, sent[stop] - room), stop - 1))
                until -= sent[stop] - sent[cuts[-1]] + latency - self.launch
            cuts.reverse()
            free = 0.0
            for number, (start, stop) in enumerate(pairwise(cuts), start=1):
                free = max(free, releases[stop - 1] + number * self.launch)
                free += latency + sent[stop] - sent[start]
            return free, cuts

        most = sent[-1] + len(atoms) * latency
        tried = {most * 0.5**power: join(most * 0.5**power) for power in range(14)}
        best = min(tried, key=lambda allowance: tried[allowance][0])
        for factor in (1.4, 1.2, 1.1, 1.04):
            tried |= {near: join(near) for near in (best * factor, best / factor)}
            best = min(tried, key=lambda allowance: tried[allowance][0])
        latest = tried[best][0] + slack
        good = [entry for entry in [*tried.values(), join(best + slack)] if entry[0] <= latest]
        free, cuts = min(good, key=lambda entry: (len(entry[1]), entry[0]))
        return free, [
            [piece for atom in atoms[start:stop] for piece in atom.pieces]
            for start, stop in pairwise(cuts)
        ]

    def _late(
        self, pieces: list[_Piece], free: float, done: int, cap: float, slack: float, scale: float
    ) -> list[list[_Piece]]:
        """Bisect for the least delay of compute. `done` batches keep the link until `free`."""
        if not pieces:
            return []
        latency = self.latency * scale
        sent = list(accumulate((n * self.rate[i] * scale for i, n in pieces), initial=0.0))

        def join(delay: float) -> list[int] | None:
            cuts, now = [0], free
            while (start := cuts[-1]) < len(pieces):
                launching = (done + len(cuts)) * self.launch
                now = max(now, self.last + launching) + latency
                room = self.deadline[pieces[start][0]] + delay - now
                stop = bisect_right(sent, sent[start] + room) - 1
                if stop <= start or launching > delay:
                    return None
                stop = min(stop, max(bisect_right(sent, sent[start] + cap) - 1, start + 1))
                now += sent[stop] - sent[start]
                cuts.append(stop)
            return cuts

        low = 0.0
        high = 2 * (free + sent[-1] + (done + len(pieces)) * (latency + self.launch))
        for _ in range(22):
            middle = (low + high) / 2
            low, high = (middle, high) if join(middle) is None else (low, middle)
        # Times far below the clock's rounding leave nothing to choose.
        cuts = join(high + slack) or [0, len(pieces)]
        return [pieces[start:stop] for start, stop in pairwise(cuts)]
