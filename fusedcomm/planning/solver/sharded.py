"""Candidate plans for sharded weights: what to keep whole, and how far to fetch ahead."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import inf
from typing import NamedTuple

from ..cost.machine import Machine
from ..events import Events
from ..operation import Operation, fuse


class Recipe(NamedTuple):
    """Sizes are shares of the memory limit, or of the model if that is smaller."""

    keep: float = 1.0  # Kept whole from forward to backward.
    favourite: int = 0  # The largest layer (1), or the next (2, ...), is kept before any other.
    gather: float = 0.25  # The largest operation of each kind.
    regather: float = 0.25
    reduce: float = 0.25
    growth: float = 1.0  # The first gathers and last reduce-scatters are exposed, so start small.
    head: float = 0.0  # The size that they start from.
    ahead: float = 1.0  # How far regathers are listed ahead of their use.
    lag: float = 0.0  # Gradients that are held back, to let regathers pass.


PER_LAYER = Recipe(keep=0.0, gather=0.0, regather=0.0, reduce=0.0)
STARTS = (
    Recipe(),
    Recipe(gather=1 / 2, regather=1 / 2, reduce=1 / 2, growth=3.0, head=1 / 8),
    Recipe(gather=1 / 16, regather=1 / 16, reduce=1 / 16),
)
_SIZES = (0.0, 1 / 64, 1 / 16, 1 / 8, 1 / 4, 0.35, 1 / 2, 1.0)
_CHOICES: dict[str, Sequence[float]] = {
    "gather": _SIZES,
    "reduce": (*_SIZES, 2.0, inf),
    "regather": _SIZES,
    "growth": (0.1, 0.3, 1.0, 3.0, inf),
    "head": (0.0, 1 / 256, 1 / 32, 1 / 8, 1.0),
    "keep": (0.0, 0.5, 0.75, 1.0),
    "favourite": (0, 1, 2, 3),
    "ahead": (0.25, 0.5, 1.0),
    "lag": (0.0, 0.125, 0.25, 0.5),
}


class _Group(NamedTuple):
    event: int  # When it is needed, or ready.
    nbytes: int
    indices: list[int]


class Builder:
    """Turns recipes into legal plans under one memory limit."""

    choices = _CHOICES

    def __init__(self, machine: Machine, limit: int) -> None:
        self.events = events = machine.events
        self.limit = limit
        self.unit = min(limit, sum(events.nbytes))
        self._fetched = machine.members("regather")
        self._forward = self._layers(self._fetched, events.need)
        trained = machine.members("reduce_scatter", "parameters")
        self._gradients = self._layers(trained, events.ready)
        self._kept: dict[tuple[float, int], tuple[list[int], list[int], list[_Group]]] = {}

    def build(self, recipe: Recipe) -> list[Operation]:
        return [operation for _, operation in self.timed(recipe)]

    def timed(self, recipe: Recipe) -> list[tuple[int, Operation]]:
        """Each operation of backward with the course's event at which it is listed."""
        floor, freed, again = self._keeping(recipe.keep, recipe.favourite)
        gathers = self._fuse(self._forward, recipe.gather, recipe, floor)
        regathers = self._fuse(again, recipe.regather, recipe._replace(head=inf), floor)
        gradients = self._gradients if recipe.reduce else self._by_layer()
        reductions = self._fuse(gradients[::-1], recipe.reduce, recipe, None)[::-1]
        listed = [(0, "gather", group) for group in gathers]
        listed += self._interleave(regathers, reductions, freed, recipe)
        parameters = self.events.parameters
        return [
            (event, one)
            for event, kind, group in listed
            for one in fuse(parameters, kind, group.indices)
        ]

    def _layers(self, indices: Sequence[int], events: list[int]) -> list[_Group]:
        groups = []
        for event, run in groupby(sorted(indices, key=events.__getitem__), events.__getitem__):
            found = list(run)
            groups.append(_Group(event, sum(self.events.nbytes[i] for i in found), found))
        return groups

    def _by_layer(self) -> list[_Group]:
        events = self.events
        trained = [index for group in self._gradients for index in group.indices]
        last = {events.need[index]: events.ready[index] for index in trained}
        return self._layers(trained, [last.get(need, 0) for need in events.need])

    def _keeping(self, share: float, favourite: int) -> tuple[list[int], list[int], list[_Group]]:
        """The floor, what `_unfetched` returns, and the layers to regather."""
        if (share, favourite) not in self._kept:
            events, kept = self.events, self._choose_kept(share, favourite) if share else set()
            again = self._layers([i for i in self._fetched if i not in kept], events.reneed)
            self._kept[share, favourite] = events.floor(kept), _unfetched(events, kept), again
        return self._kept[share, favourite]

    def _choose_kept(self, share: float, favourite: int) -> set[int]:
        """Keep what is used last: it is held for the shortest time, and backward starts on it."""
        events = self.events
        order = sorted(self._fetched, key=lambda i: (-events.release[i], -i))
        if 0 < favourite <= len(self._forward):
            layer = sorted(self._forward, key=lambda group: -group.nbytes)[favourite - 1]
            order.sort(key=lambda index: events.need[index] != layer.event)

        def peak(count: int) -> int:
            return max(events.floor(set(order[:count])))

        count = bisect_right(range(1, len(order) + 1), max(share * self.limit, peak(0)), key=peak)
        kept = set(order[:count])
        spare = self.limit - peak(count) if share == 1 else 0
        for index in order[count:]:  # Smaller parameters may fit in what is left.
            if events.nbytes[index] <= spare:
                spare -= events.nbytes[index]
                kept.add(index)
        return kept

    def _fuse(
        self, layers: list[_Group], share: float, recipe: Recipe, floor: list[int] | None
    ) -> list[_Group]:
        """Join neighbours. A fetch is forced with its first layer, so the rest must fit then."""
        groups: list[_Group] = []
        indices: list[int] = []
        event = nbytes = done = reached = 0
        size = room = 0.0
        for layer in layers:
            if floor is not None and indices:
                room = min(room, self.limit - max(floor[reached : layer.event]))
            if indices and nbytes + layer.nbytes <= size and layer.nbytes <= room:
                room -= layer.nbytes
            else:
                if indices:
                    groups.append(_Group(event, nbytes, indices))
                done += nbytes
                ramp = recipe.head * self.unit + (recipe.growth * done if done else 0)
                size, room = min(share * self.unit, ramp), inf
                event, nbytes, indices = layer.event, 0, []
            nbytes += layer.nbytes
            indices += layer.indices
            reached = layer.event
        return [*groups, _Group(event, nbytes, indices)] if indices else groups

    def _interleave(
        self, regathers: list[_Group], reductions: list[_Group], base: list[int], recipe: Recipe
    ) -> Iterator[tuple[int, str, _Group]]:
        """List each operation at the event that allows it, so that none holds up another."""
        timed = []
        event, fetched = self.events.turn, 0
        room = min(recipe.ahead * self.unit, self.limit)
        for group in regathers:
            fetched += group.nbytes
            while event < group.event and base[event] + fetched > room:
                event += 1
            timed.append((event, 0, "regather", group))
        later, held = 0, 0
        for number, group in enumerate(reductions):
            while later < len(reductions) - 1 and (
                later < number or held + reductions[later].nbytes <= recipe.lag * self.unit
            ):
                held += reductions[later].nbytes
                later += 1
            timed.append((reductions[later].event, 1, "reduce_scatter", group))
            held -= group.nbytes
        timed.sort(key=lambda entry: entry[:2])
        return ((event, kind, group) for event, _, kind, group in timed)


def least_window(events: Events) -> int:
    """What must be whole at one time, and two more layers: three times the largest, as a rule.

    The two are sized by the second largest layer, so that one huge embedding counts only once.
    """
    sizes = sorted(sum(events.nbytes[index] for index in run) for run in events.layers)
    window = max(events.floor()) + 2 * (sizes[-2] if len(sizes) > 1 else 0)
    return min(window, sum(sizes))


def _unfetched(events: Events, kept: set[int]) -> list[int]:
    """Whole bytes at each event of backward, less all that has been regathered up to there."""
    freed = [0] * len(events.times)
    for event, nbytes in zip(events.ready, events.nbytes):
        freed[event] += nbytes
    alive = sum(events.nbytes[index] for index in kept)
    return [alive := alive - nbytes for nbytes in freed]
