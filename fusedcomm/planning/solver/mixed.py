"""Candidate plans for parameters of several placements.

Each placement's builder works as if it had the link to itself, and their orders are merged by the
events of backward. The search then tunes all their recipes against the real, shared link.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ..cost.machine import Machine
from ..operation import Operation
from . import batches, sharded

_Timed = list[tuple[int, Operation]]


class Recipe(NamedTuple):
    all_reduce: batches.Recipe = batches.Recipe()
    gather: batches.Recipe = batches.Recipe()  # These two are for "optimizer".
    reduce_scatter: batches.Recipe = batches.Recipe()
    weights: sharded.Recipe = sharded.STARTS[0]
    late: float = 0.0  # The share of the all-reduces that lets every reduce-scatter pass.


_WHOLE = batches.Recipe(largest=1.0, largest_late=1.0, least=0.0)
_FINE = batches.Recipe(largest=1 / 32, largest_late=1 / 16, least=0.0)
STARTS = (
    Recipe(),
    Recipe(_WHOLE, _WHOLE, _WHOLE, sharded.STARTS[1]),
    Recipe(_FINE, _FINE, _FINE, sharded.STARTS[2]),
)
# As little as possible in flight.
_FINEST = batches.Recipe(largest=1 / 64, largest_late=1 / 64, least=0.0)
LEAN = Recipe(_FINEST, _FINEST, _FINEST, sharded.PER_LAYER._replace(reduce=1e-9, ahead=0.0))


class Builder:
    def __init__(self, machine: Machine, limit: int | None, most: float) -> None:
        self.machine = machine
        self._builders: dict[str, Any] = {}
        for kind, how in (("gather", "optimizer"), ("reduce_scatter", "optimizer")):
            if machine.members(kind, how):
                self._builders[kind] = batches.Builder(machine, kind, most)
        if machine.members("all_reduce"):
            self._builders["all_reduce"] = batches.Builder(machine, "all_reduce")
        if machine.fetches:
            assert limit is not None
            self._builders["weights"] = sharded.Builder(machine, limit)
        self._timed: dict[tuple[str, Any], _Timed] = {}

    def within(self, limit: int | None) -> "Builder":
        """Go over to another memory limit. What does not depend on that is kept."""
        if limit is not None and limit != self._builders["weights"].limit:
            self._builders["weights"] = sharded.Builder(self.machine, limit)
            self._timed = {key: own for key, own in self._timed.items() if key[0] != "weights"}
        return self

    @property
    def choices(self) -> dict[str, Sequence[float]]:
        """A dotted name is a number in one of the inner recipes."""
        late = self.machine.overlap and "all_reduce" in self._builders
        found: dict[str, Sequence[float]] = {"late": (0.0, 0.25, 0.5, 0.75, 1.0)} if late else {}
        for part, builder in reversed(self._builders.items()):
            found |= {f"{part}.{name}": values for name, values in builder.choices.items()}
        return found

    def build(self, recipe: Recipe) -> list[Operation]:
        timed: _Timed = []
        for part in self._builders:
            if (key := (part, getattr(recipe, part))) not in self._timed:
                self._timed[key] = self._time(*key)
            own = self._timed[key]
            if part == "all_reduce":
                early = round(len(own) * (1 - recipe.late))
                own = own[:early] + [(self.machine.turn, one) for _, one in own[early:]]
            timed += own
        # At one event, regathers are the most urgent and all-reduces the least.
        urgency = {"gather": 0, "regather": 0, "reduce_scatter": 1, "all_reduce": 2}
        timed.sort(key=lambda entry: (entry[0], urgency[entry[1].kind]))
        return [operation for _, operation in timed]

    def _time(self, part: str, recipe: Any) -> _Timed:
        """Gathers get -1, to be listed first."""
        machine, builder = self.machine, self._builders[part]
        if part == "weights":
            return [
                (-1 if one.kind == "gather" else machine.event(event), one)
                for event, one in builder.timed(recipe)
            ]
        order = builder.build(recipe)
        if part == "gather":
            return [(-1, one) for one in order]
        ready = (max([machine.ready[piece[0]] for piece in one.parts]) for one in order)
        return list(zip(accumulate(ready, max), order))
