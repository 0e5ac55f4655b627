"""Picks groups, partitions and order, once every parameter has its placement.

A builder turns a *recipe* of a few numbers into a legal order. The search changes one number at a
time while the simulated step gets shorter, and then tries small moves on the best orders. Among
those that are nearly as fast as the fastest, it takes the sturdiest. Effort is counted in work,
never in seconds, so every rank finds the same plan.
"""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any, NamedTuple

from .. import rules
from ..cost import memory
from ..cost.baselines import BUCKET_CAPS_MB, ddp_buckets, per_layer
from ..cost.machine import Machine
from ..draw import draw
from ..fields import PlanError
from ..operation import KINDS, Operation
from . import batches, mixed, moves, sharded
from .moves import Order

# Up to this many parameters, every small move is tried, and no time is given up for sturdiness:
# there are few operations anyway.
_SMALL = 12
# What a sturdier order may lose: this share of the step, and this share of the link's time.
_TOLERANCE, _LINK_TOLERANCE = 0.01, 0.03
_JITTER = 1.15
_COUNTS_TRIED = 32
# Sturdiness counts each operation as this share of the step, and the longest as this share of its
# own time, since the copies into and out of its buffer cannot overlap with it.
_PER_OPERATION, _PER_LONGEST = 0.0002, 0.05
# An all-reduce that overlaps with forward counts more: it also ends in an unpack and a call of the
# optimizer on the training thread.
_PER_DEFERRED = 0.0015
# The default memory limit grows only for this share of the step, and up to this share of the model.
_WORTH_MEMORY, _WIDEST_WINDOW = 0.03, 0.25
# A sharded operation is staged in a buffer of its size. So it takes at most this share of the
# model, unless that is too few bytes to be worth another operation.
_LARGEST_SHARE, SMALLEST_BYTES = 0.25, 2 << 20


def largest_bytes(machine: Machine) -> float:
    return max(_LARGEST_SHARE * sum(p.nbytes for p in machine.parameters), SMALLEST_BYTES)


def best_order(machine: Machine, limit: int | None) -> Order:
    used = {how for how in KINDS if machine.members(KINDS[how][0], how)}
    most = largest_bytes(machine)
    if len(used) > 1:
        return fitted_order(machine, limit, most, inf, [])
    if not used:
        return ()
    if used == {"parameters"}:
        assert limit is not None
        builder = sharded.Builder(machine, limit)
        searching = _Search(machine, limit, builder, _TOLERANCE, most)
        usual = moves.bounded(machine, builder.build(sharded.PER_LAYER), most)
        if not searching.small and (launches := machine.launches(usual, limit)):
            # A reduce-scatter holds its gradients, their packed copy and what it receives.
            searching.most_held = max([limit / 2, *launches.held])
        return searching.run([usual], sharded.STARTS)
    order: Order = ()
    kinds = KINDS[used.pop()]
    for kind in kinds:  # Each kind has the link to itself.
        among = machine.members(kind)
        plain = [per_layer(machine.parameters, kind, among)]
        if kind != "gather":
            plain += [ddp_buckets(machine.parameters, cap, kind, among) for cap in BUCKET_CAPS_MB]
        starts = [batches.Recipe(), batches.Recipe(largest=1.0, largest_late=1.0, least=0.0)]
        batching = batches.Builder(machine, kind, inf if kind == "all_reduce" else most)
        order += _Search(machine, limit, batching, _TOLERANCE / len(kinds), most).run(plain, starts)
    return order


def fitted_order(
    machine: Machine,
    limit: int | None,
    most: float,
    budget: float,
    known: Sequence[Order],
    effort: float = 1.0,
) -> Order:
    """Searches all kinds together, for an order within `budget`, or else as near as can be."""
    builder = mixed.Builder(machine, limit, most)
    searching = _Search(machine, limit, builder, _TOLERANCE, most, budget)
    searching.effort = int(effort * searching.effort)
    starts = [*mixed.STARTS, mixed.LEAN] if budget < inf else mixed.STARTS
    return searching.run([*known, builder.build(mixed.STARTS[0])], starts)


def best_unhalved(machine: Machine, order: Order, limit: int | None) -> int:
    """How many all-reduces to finish in backward, where the link would otherwise idle."""

    def seconds(unhalved: int) -> float:
        launches = machine.launches(order, limit, unhalved)
        assert launches is not None
        return sum(machine.play(launches, factor) for factor in (1.0, _JITTER, 1 / _JITTER))

    count = sum(kind == "all_reduce" for kind, _ in order) if machine.halved else 0
    return count and min([*range(0, count, -(-count // _COUNTS_TRIED)), count], key=seconds)


def default_limit(machine: Machine) -> int:
    """The smallest limit that keeps the link or compute busy."""

    def idle(limit: int) -> tuple[float, float]:
        """Seconds in which neither need be, and the step's."""
        builder = mixed.Builder(machine, limit, largest_bytes(machine))
        orders = [builder.build(recipe) for recipe in mixed.STARTS]
        seconds, best = min((machine.seconds(order, limit), order) for order in orders)
        sending = sum(
            (stop - start) * machine.width(kind, index) / machine.links[kind].bytes_per_second
            for kind, parts in best
            for index, start, stop in parts
        )
        return seconds - machine.unsent - max(machine.compute, sending + machine.stepping), seconds

    limits = [sharded.least_window(machine.events)]
    while 0 < limits[-1] * 1.5 <= _WIDEST_WINDOW * sum(machine.events.nbytes):
        limits.append(max(int(limits[-1] * 1.5), limits[-1] + 1))
    if len(limits) == 1:
        return limits[0]
    least, step = idle(limits[-1])
    return next(limit for limit in limits if idle(limit)[0] <= least + _WORTH_MEMORY * step)


class _Score(NamedTuple):
    excess: float  # Bytes above the budget.
    seconds: float
    fragility: float  # Lower is sturdier.
    link_seconds: float


_ILLEGAL = _Score(inf, inf, inf, 0.0)
_Goal = Callable[[Order], tuple[float, ...]]


class _Search:
    def __init__(
        self,
        machine: Machine,
        limit: int | None,
        builder: batches.Builder | sharded.Builder | mixed.Builder,
        tolerance: float,
        most: float,
        budget: float = inf,
    ) -> None:
        self.machine, self.limit, self.builder = machine, limit, builder
        self.most, self.budget = most, budget
        self.small = len(machine.parameters) <= _SMALL
        self.tolerance = 0.0 if self.small else tolerance
        self.scores: dict[Order, _Score] = {}
        self.built: dict[Any, Order] = {}
        self.work = 0
        self.most_held = inf
        # A stage's work, counted in parts and operations that are simulated.
        self.effort = 40_000 + 60 * len(machine.parameters)

    def run(self, usual: Iterable[Sequence[Operation]], starts: Sequence[Any]) -> Order:
        to_beat = min(self._score(self._bounded(order)) for order in usual).seconds
        self._descend(starts, self._fast)
        for order in self._seeds():
            self._polish(order, self._fast)
        best = self._score(min(self.scores, key=self._fast))
        slack = min(self.tolerance * best.seconds, _LINK_TOLERANCE * best.link_seconds)
        ceiling = max(min(best.seconds + slack, to_beat), best.seconds) * (1 + 1e-12)

        def sturdy(order: Order) -> tuple[float, ...]:
            score = self._score(order)
            return score.excess, max(score.seconds, ceiling), score.fragility

        self._descend([min(self.built, key=lambda recipe: sturdy(self.built[recipe]))], sturdy)
        self._polish(min(self.scores, key=sturdy), sturdy)
        return min(self.scores, key=sturdy)

    def _seeds(self) -> list[Order]:
        ranked = sorted(self.scores, key=self._fast)
        if not self.small:
            return ranked[:1]
        if not self.machine.fetches:
            return ranked[:4]
        # A tight limit leaves few legal moves, so start from unlike orders as well.
        parameters, placements = self.machine.parameters, self.machine.placements
        drawn = [
            self._bounded(sorted(order, key=lambda entry: entry.kind != "gather"))
            for order in (draw(parameters, seed, placements, self.limit) for seed in range(40))
        ]
        return ranked[:3] + sorted(drawn, key=self._fast)[:5]

    def _bounded(self, order: Sequence[Operation]) -> Order:
        return moves.bounded(self.machine, order, self.most)

    def _fast(self, order: Order) -> tuple[float, ...]:
        return self._score(order)[:3]

    def _descend(self, starts: Sequence[Any], goal: _Goal) -> None:
        def value(recipe: Any) -> tuple[float, ...]:
            if recipe not in self.built:
                self.built[recipe] = self._bounded(self.builder.build(recipe))
                self.work += len(self.machine.parameters)
            return goal(self.built[recipe])

        until = self.work + 2 * self.effort
        for recipe in sorted(starts, key=value):
            before = None
            while recipe != before:
                before = recipe
                for name, values in self.builder.choices.items():
                    if self.work > until:
                        return
                    others = [_with(recipe, name, other) for other in values]
                    recipe = min([recipe, *others], key=value)

    def _polish(self, order: Order, goal: _Goal) -> None:
        """Take the first move that helps, until none does."""
        until = self.work + (self.effort if self.small else self.effort // 2)
        reached = goal(order)
        while True:
            nearby = (moves.changes if self.small else moves.merges)(self.machine, order)
            for other in map(self._bounded, nearby):
                if self.work > until:
                    return
                if (value := goal(other)) < reached:
                    order, reached = other, value
                    break
            else:
                return

    def _score(self, order: Order) -> _Score:
        score = self.scores.get(order)
        if score is None:
            self.work += sum(len(parts) + 4 for _, parts in order)
            score = self.scores[order] = self._measure(order)
        return score

    def _measure(self, order: Order) -> _Score:
        machine, limit = self.machine, self.limit
        launches = machine.launches(order, limit)
        if launches is None:
            return _ILLEGAL
        if machine.fetches:
            if max(launches.held, default=0) > self.most_held:
                return _ILLEGAL
            try:
                rules.check_chain(machine.parameters, order)
            except PlanError:
                return _ILLEGAL
        peak = memory.peak_bytes(machine, order, launches) if self.budget < inf else 0
        # Slower compute is a faster link, to scale. So two more plays cover all four errors.
        times = [machine.play(launches, factor) for factor in (1.0, _JITTER, 1 / _JITTER)]
        deferred = sum(kind == "all_reduce" for kind, _ in order) if machine.overlap else 0
        counted = _PER_OPERATION * (len(order) - deferred) + _PER_DEFERRED * deferred
        fragility = sum(times) / 3 * (1 + counted)
        fragility += _PER_LONGEST * max(launches.seconds, default=0.0)
        seconds = float(f"{times[0]:.13g}")
        return _Score(max(peak - self.budget, 0), seconds, fragility, sum(launches.seconds))


def _with(recipe: Any, name: str, value: float) -> Any:
    outer, _, inner = name.partition(".")
    changed = _with(getattr(recipe, outer), inner, value) if inner else value
    return recipe._replace(**{outer: changed})
