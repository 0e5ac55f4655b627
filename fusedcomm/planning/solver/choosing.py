"""shard="auto": picks each layer's placement, and the memory limit, under a budget.

Many choices are *sketched*, each with a ready-made recipe for its order. The best few sketches then
get a real search, and compete with the plans for the single modes. As there, effort is counted in
work and never in seconds.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate, combinations, pairwise, product
from math import inf, prod
from typing import NamedTuple

from ...units import format_bytes
from .. import placement, rules
from ..cost import memory
from ..cost.bound import least_seconds
from ..cost.machine import Machine
from ..events import Events
from ..fields import PlanError, wrong
from ..placement import Placements
from ..profile import Parameter, Profile
from . import mixed, moves, ordering
from .moves import Order

Allowed = Mapping[str, Collection[str]]

_MODES = ("none", "optimizer", "parameters")  # From the most memory to the least.
_RECIPES = (*mixed.STARTS, mixed.LEAN)
# The largest sharded operation, as a share of what it may be without a budget.
_GRAINS = (1, 1 / 2, 1 / 4, 1 / 16, 1 / 64)
_FEW_CHOICES, _FEW_PARAMETERS = 243, 24  # Up to this many, every choice is sketched.
_GLANCE = 0.1  # The share of a search's effort that ranks finalists, if there are many.
_BRIEF = 0.3  # The share of it that refines the best sketch, if there are many layers.
_SKETCHING = 20_000  # The least work for each stage of sketches.
_HOPEFUL = 1.05  # A search gains less than this on a sketch.
_NEAR = 1.15  # Times the budget.
_PER_BORDER = (
    0.0002  # What a change of placement between neighbours counts, as a share of the step.
)
_WORTH_MIXING = 1.003  # A single mode is simpler, so a mix must be this many times as fast.


class Candidate(NamedTuple):
    seconds: float
    peak_bytes: int
    placements: Placements
    limit: int | None
    most: float  # Bytes of the largest sharded operation that was allowed.
    order: Order


class _Sketch(NamedTuple):
    choice: tuple[str, ...]  # Per layer.
    grain: float
    recipe: mixed.Recipe


class Chooser:
    """`ceiling` bounds the memory limit."""

    def __init__(
        self, profile: Profile, allowed: Allowed | None, overlap: bool, ceiling: int | None
    ) -> None:
        self.profile, self.overlap, self.ceiling = profile, overlap, ceiling
        layers: dict[tuple[int, tuple[str, ...]], int] = {}
        self.layer_of = [
            layers.setdefault((p.layer if p.layer >= 0 else -1 - index, options), len(layers))
            for index, (p, options) in enumerate(_options(allowed, profile.parameters))
        ]
        self.options = [options for _, options in layers]
        self.nbytes = [0] * len(layers)
        for p, layer in zip(profile.parameters, self.layer_of):
            self.nbytes[layer] += p.nbytes
        choices = prod(map(len, self.options))
        self.few = choices <= _FEW_CHOICES and len(self.layer_of) <= _FEW_PARAMETERS
        # Each mode for every layer that allows it.
        self.singles = list(dict.fromkeys(self._nearest([how] * len(layers)) for how in _MODES))
        self.work = 0  # In parameters and operations that are simulated.
        self._machine = lru_cache(maxsize=8)(self._new_machine)
        self._searched: dict[tuple[str, ...], Candidate] = {}

    def leanest(self, enough: float = 0) -> Candidate:
        """The plan with the least memory, or any that needs no more than `enough`."""
        if self.ceiling is not None:  # Not even the layers that must be sharded may fit.
            forced = self._machine(self.singles[0]).placements
            rules.check_limit(Events(self.profile.parameters, forced), self.ceiling)
        sketches = [
            each
            for choice in (product(*self.options) if self.few else self.singles)
            for each in self._sketch(_Sketch(choice, _GRAINS[-1], mixed.LEAN), 0, prune=False)
        ]
        found = sorted(sketches, key=lambda each: each.peak_bytes)
        if self.few and found[0].peak_bytes > enough:
            found += [self._refined(each, 0, _GLANCE) for each in found[:6]]
        for choice in self.singles:
            if (least := min(each.peak_bytes for each in found)) > enough:
                found += self._single(choice, least)
        return min(found, key=lambda each: each.peak_bytes)

    def fastest(self, budget: float) -> Candidate:
        lean = self.leanest(budget)
        if (least := lean.peak_bytes) > budget:
            raise PlanError(
                f"no plan fits budget_bytes={budget} ({format_bytes(budget)}). The least budget "
                f"for this model on {self.profile.world} ranks is {least} ({format_bytes(least)})"
            )
        sketches = sorted([*self._explore(budget), lean], key=_tidy)
        fitting = [each for each in sketches if each.peak_bytes <= budget]
        uniform = [self._machine(choice).placements for choice in self.singles]
        found: list[Candidate] = []
        for (
            choice
        ) in self.singles:  # With many layers, only those that the sketches leave a chance.
            own = (e.seconds for e in fitting if e.placements == self._machine(choice).placements)
            if self.few or min(own, default=inf) <= _HOPEFUL * fitting[0].seconds:
                found += [
                    each for each in self._single(choice, budget) if each.peak_bytes <= budget
                ]
        finalists = _unlike(fitting, 6 if self.few else 1)
        for placements in uniform if self.few else ():
            finalists += _unlike([each for each in fitting if each.placements == placements], 1)
        if self.few:
            finalists = self._shortlist(finalists, sketches, budget)
            found += finalists
        for each in dict.fromkeys(finalists):
            bound = least_seconds(Machine(self.profile, each.placements, self.overlap), each.limit)
            if all(bound < other.seconds for other in found):
                found.append(self._refined(each, budget, 1.0 if self.few else _BRIEF))

        def cost(each: Candidate) -> float:
            seconds = each.seconds * (1 if each.placements in uniform else _WORTH_MIXING)
            return float(f"{seconds:.13g}")  # Of equals, the first mode is the simplest.

        return min(found, key=cost)

    def _shortlist(
        self, fitting: list[Candidate], sketches: list[Candidate], budget: float
    ) -> list[Candidate]:
        """With few choices, short searches tell more than sketches. They may also save memory."""
        near = [each for each in sketches if budget < each.peak_bytes <= _NEAR * budget]
        quicker = [each for each in near if each.seconds < fitting[0].seconds]
        leaner = sorted(quicker, key=lambda each: each.peak_bytes)
        entrants = dict.fromkeys([*fitting, *_unlike(leaner, 4), *_unlike(quicker, 2)])
        glanced = (self._refined(each, budget, _GLANCE) for each in entrants)
        best = min(glanced, key=lambda each: (max(each.peak_bytes, budget), each.seconds))
        if best.limit is None:
            return [best]
        # The order stays legal under a higher limit, and may find a use for one more layer.
        highest = self._limits(Machine(self.profile, best.placements, self.overlap))[-1]
        limits = {min(best.limit + nbytes, highest) for nbytes in self.nbytes} - {best.limit}
        roomy = [self._refined(best._replace(limit=one), budget, _GLANCE) for one in sorted(limits)]
        roomy = [
            each for each in roomy if each.peak_bytes <= budget and each.seconds < best.seconds
        ]
        return [min(roomy, key=lambda each: each.seconds, default=best)]

    def _refined(self, sketch: Candidate, budget: float, effort: float) -> Candidate:
        machine = Machine(self.profile, sketch.placements, self.overlap)
        order = ordering.fitted_order(
            machine, sketch.limit, sketch.most, budget, [sketch.order], effort
        )
        return _measured(machine, order, sketch.limit, sketch.most)

    def _single(self, choice: tuple[str, ...], budget: float) -> list[Candidate]:
        """What `search` gives for this mode by name, unless it cannot possibly fit."""
        machine = self._machine(choice)
        if memory.lasting_bytes(machine) > budget + 1 or not self._limits(machine):
            return []
        if choice not in self._searched:
            limit = None
            if machine.fetches:
                limit = ordering.default_limit(machine) if self.ceiling is None else self.ceiling
            order = ordering.best_order(machine, limit)
            self._searched[choice] = _measured(machine, order, limit, inf)
        return [self._searched[choice]]

    def _explore(self, budget: float) -> list[Candidate]:
        """Every sketch that was tried."""
        tried: dict[_Sketch, list[Candidate]] = {}
        effort = _SKETCHING + 20 * len(self.layer_of)

        def value(sketch: _Sketch) -> tuple[float, float]:
            if sketch not in tried:
                tried[sketch] = self._sketch(sketch, budget)
            values = [(max(each.peak_bytes, budget), _tidy(each)) for each in tried[sketch]]
            return min(values, default=(inf, inf))

        grains = _GRAINS if budget < inf else _GRAINS[:1]

        def styled(choice: tuple[str, ...]) -> _Sketch:
            """Smaller operations, for as long as they help."""
            found: list[_Sketch] = []
            for grain in grains:
                fits = found and not self.few and value(found[-1])[0] <= budget
                recipes = [found[-1].recipe] if fits else _RECIPES
                found.append(min((_Sketch(choice, grain, each) for each in recipes), key=value))
                if not self.few and len(found) > 1 and value(found[-2]) < value(found[-1]):
                    break
            return min(found, key=value)

        for choice in product(*self.options) if self.few else self.singles:
            styled(choice)
        if not self.few:
            until = self.work + effort
            for choice in self._splits():
                if self.work < until:
                    value(_Sketch(choice, grains[len(grains) // 2], _RECIPES[0]))
            best, until = min(tried, key=value), self.work + effort
            while self.work < until:
                before = best
                best = min(best, styled(best.choice), key=value)
                for start, stop, how in self._runs():
                    if self.work < until:
                        wishes = [
                            *best.choice[:start],
                            *[how] * (stop - start),
                            *best.choice[stop:],
                        ]
                        best = min(best, best._replace(choice=self._nearest(wishes)), key=value)
                if best == before:
                    break
        return [each for found in tried.values() for each in found]

    def _splits(self) -> Iterator[tuple[str, ...]]:
        """One placement for the first, last, smallest or largest layers, and one for the rest."""
        forward = list(range(len(self.options)))
        by_size = sorted(forward, key=self.nbytes.__getitem__)
        for share in (1 / 2, 1 / 4, 3 / 4, 1 / 8, 7 / 8, 3 / 8, 5 / 8, 1 / 32):
            room = share * sum(self.nbytes)
            for order in (forward, forward[::-1], by_size, by_size[::-1]):
                totals = accumulate(self.nbytes[layer] for layer in order)
                chosen = {layer for layer, total in zip(order, totals) if total <= room}
                for rich, lean in combinations(_MODES, 2):
                    yield self._nearest([rich if layer in chosen else lean for layer in forward])

    def _runs(self) -> Iterator[tuple[int, int, str]]:
        """Ever shorter runs of layers, with a placement to try on each."""
        size = count = len(self.options)
        while size > 1:
            size = -(-size // 3)
            for start, how in product(range(0, count, size), _MODES):
                yield start, min(start + size, count), how

    def _sketch(self, sketch: _Sketch, budget: float, prune: bool = True) -> list[Candidate]:
        """A candidate for each memory limit that was tried, in search of the highest that fits."""
        machine = self._machine(sketch.choice)
        spare = budget - memory.lasting_bytes(machine)
        if (prune and spare < -1) or not (limits := self._limits(machine)):
            return []
        most = max(sketch.grain * ordering.largest_bytes(machine), ordering.SMALLEST_BYTES)
        found: list[Candidate] = []
        low, high = limits[0], int(max(limits[0], min(limits[-1], spare)))
        limit, fitted = high, False
        builder = mixed.Builder(machine, limit if machine.fetches else None, most)
        for attempts_left in reversed(range(6 if self.few else 3)):
            given = limit if machine.fetches else None
            order = builder.within(given).build(sketch.recipe)
            found.append(_measured(machine, moves.bounded(machine, order, most), given, most))
            self.work += len(self.layer_of) + 2 * len(found[-1].order)
            excess = found[-1].peak_bytes - budget
            if excess <= 0:
                low, fitted = limit, True
            else:
                high = limit
            if low == high or (fitted and not self.few):
                break
            if fitted:
                limit = (low + high) // 2
            else:
                limit = int(max(low, limit - excess)) if attempts_left > 1 else low
        return found

    def _limits(self, machine: Machine) -> range:
        """The memory limits worth having."""
        if not machine.fetches:
            return range(1)
        most = min(sum(machine.events.nbytes), inf if self.ceiling is None else self.ceiling)
        return range(max(machine.events.floor()), int(most) + 1)

    def _nearest(self, wishes: list[str]) -> tuple[str, ...]:
        """A layer that may not have its wish gets the next leaner placement, or else its last."""
        return tuple(
            wish if wish in options else options[0 if wish == "none" else -1]
            for wish, options in zip(wishes, self.options)
        )

    def _new_machine(self, choice: tuple[str, ...]) -> Machine:
        return Machine(self.profile, [choice[layer] for layer in self.layer_of], self.overlap)


def _tidy(candidate: Candidate) -> float:
    borders = sum(one != other for one, other in pairwise(candidate.placements))
    return candidate.seconds * (1 + _PER_BORDER * borders)


def _unlike(sketches: list[Candidate], count: int) -> list[Candidate]:
    """The first of each choice of placements, up to `count`."""
    first: dict[Placements, Candidate] = {}
    for each in sketches:
        first.setdefault(each.placements, each)
    return list(first.values())[:count]


def _measured(machine: Machine, order: Order, limit: int | None, most: float) -> Candidate:
    launches = machine.launches(order, limit)
    assert launches is not None  # Builders and searches give legal orders.
    peak = memory.peak_bytes(machine, order, launches)
    most = min(most, ordering.largest_bytes(machine))
    return Candidate(machine.play(launches), peak, machine.placements, limit, most, order)


def _options(
    allowed: Allowed | None, parameters: tuple[Parameter, ...]
) -> Iterator[tuple[Parameter, tuple[str, ...]]]:
    if allowed is None:
        allowed = {}
    if not isinstance(allowed, Mapping):
        raise wrong("allowed", "a mapping from parameters' names to placements", allowed)
    placement.check_names(allowed, parameters, "allowed")
    for p in parameters:
        what, given = f"allowed[{p.name!r}]", allowed.get(p.name, _MODES)
        if not isinstance(given, Collection) or not given:
            raise wrong(what, "one placement or more", given)
        modes = {
            placement.checked(how, what) for how in ([given] if isinstance(given, str) else given)
        }
        if "local" in modes and len(modes) > 1:
            raise PlanError(f'{what}: "local" trains another model, so it cannot be one of several')
        yield p, tuple(how for how in placement.PLACEMENTS if how in modes)
