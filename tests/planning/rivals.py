"""What the search is held against: exhaustive search, the usual plans and random ones.

All are cut to the size that the search allows a sharded operation.
"""

from contextlib import suppress
from itertools import combinations, pairwise, product
from math import inf

from fusedcomm.planning import rules
from fusedcomm.planning.cost import memory
from fusedcomm.planning.cost.baselines import BUCKET_CAPS_MB, ddp_buckets, per_layer
from fusedcomm.planning.cost.machine import Machine
from fusedcomm.planning.draw import draw
from fusedcomm.planning.operation import KINDS, REDUCTIONS
from fusedcomm.planning.plan import Operation, Part, PlanError
from fusedcomm.planning.solver import moves, sharded
from fusedcomm.planning.solver.ordering import largest_bytes


def played(machine, order, limit=None):
    return machine.seconds(moves.bounded(machine, order, largest_bytes(machine)), limit)


def usual(profile, shard, overlap, limit):
    """The best of one operation per layer and of DDP's buckets at every cap."""
    machine, parameters = Machine(profile, shard, overlap), profile.parameters
    if shard == "parameters":
        return played(machine, sharded.Builder(machine, limit).build(sharded.PER_LAYER), limit)
    kind = KINDS[shard][-1]
    gathers = per_layer(parameters, "gather") if shard == "optimizer" else []
    reductions = [ddp_buckets(parameters, cap, kind) for cap in BUCKET_CAPS_MB]
    reductions.append(per_layer(parameters, kind))
    return min(played(machine, gathers + order) for order in reductions)


def best_random(profile, shard, overlap, limit, count):
    machine = Machine(profile, shard, overlap)
    orders = (draw(profile.parameters, seed, machine.placements, limit) for seed in range(count))
    return min(played(machine, order, limit) for order in orders)


def exhaustive(profile, shard, overlap, limit, halves=False):
    """The best of every grouping in every order, of whole parameters or of their halves."""
    machine, parameters = Machine(profile, shard, overlap), profile.parameters

    def orders(kind, indices=None):
        indices = machine.members(kind) if indices is None else indices
        parts = []
        for index in indices:
            numel = parameters[index].numel
            bounds = sorted({0, numel // 128 * 64 if halves else 0, numel})
            parts += [Part(index, *pair) for pair in pairwise(bounds)]
        return list(_groupings(parameters, kind, parts))

    def seconds(order):
        try:
            rules.check_chain(parameters, order)
        except PlanError:
            return inf
        return played(machine, order, limit)

    if shard != "parameters":  # Kinds do not share the link, so each is best on its own.
        best = [
            min(orders(kind), key=lambda order: played(machine, order)) for kind in KINDS[shard]
        ]
        return played(machine, [operation for order in best for operation in order])
    fetched = machine.members("gather")
    gathers, reductions = orders("gather"), orders("reduce_scatter")
    best = inf
    for count in range(len(fetched) + 1):
        for again in combinations(fetched, count):
            regathers = orders("regather", again)
            # All gathers end before backward begins, so the best are the same for any backward.
            forward = min(gathers, key=lambda order: _forward(machine, order, again, limit))
            if _forward(machine, forward, again, limit) < inf:
                for one in regathers:
                    for other in reductions:
                        best = min(best, *(seconds(forward + mix) for mix in _mixes(one, other)))
    return best


def frontier(profile, overlap):
    """(peak bytes, seconds) of every plan of whole parameters, with every placement and limit.

    Reductions come in every grouping and order. Gathers and regathers come in every grouping of
    neighbours, in the order of their use.
    """
    found = set()
    for placements in product(KINDS, repeat=len(profile.parameters)):
        machine = Machine(profile, placements, overlap)
        limits = [None]
        if machine.fetches:
            sizes = product(*({0, nbytes} for nbytes in machine.events.nbytes))
            limits = {sum(some) for some in sizes if sum(some) >= max(machine.events.floor())}
        for whole in _plans(machine):
            order = moves.bounded(machine, whole, largest_bytes(machine))
            for limit in limits:
                if launches := machine.launches(order, limit):
                    found.add((memory.peak_bytes(machine, order, launches), machine.play(launches)))
    return found


def budgets(plans, least, shares):
    """From the least that both sides can keep at 0, to what the fastest plan takes at 1."""
    low = max(least, min(plans)[0])
    high = max(low, min(plans, key=lambda plan: plan[::-1])[0])
    return sorted({int(low + share * (high - low)) for share in shares})


def _plans(machine):
    parameters, fetched = machine.parameters, machine.members("regather")

    def orders(kind, indices):
        parts = [Part(index, 0, parameters[index].numel) for index in indices]
        for order in _groupings(parameters, kind, parts):
            if kind in REDUCTIONS or [part for _, own in order for part in own] == parts:
                yield order

    def of(kind, how):
        return list(orders(kind, machine.members(kind, how)))

    forward = list(product(of("gather", "optimizer"), of("gather", "parameters")))
    subsets = [some for n in range(len(fetched) + 1) for some in combinations(fetched[::-1], n)]
    backward = [order for again in subsets for order in orders("regather", again)]
    for how, kinds in KINDS.items():
        backward = [mix for pair in product(backward, of(kinds[-1], how)) for mix in _mixes(*pair)]
    for order in backward:
        with suppress(PlanError):
            rules.check_chain(parameters, order)
            yield from (first + second + order for first, second in forward)


def _forward(machine, gathers, again, limit):
    """With the regathers one by one as they are needed, which is legal if anything is."""
    order = sorted(again, key=machine.events.reneed.__getitem__)
    parts = [Part(index, 0, machine.parameters[index].numel) for index in order]
    return played(machine, gathers + [Operation("regather", (part,)) for part in parts], limit)


def _groupings(parameters, kind, parts):
    if not parts:
        yield []
        return
    part = parts[-1]
    for order in _groupings(parameters, kind, parts[:-1]):
        for place in range(len(order) + 1):
            yield [*order[:place], Operation(kind, (part,)), *order[place:]]
        for place, (_, others) in enumerate(order):
            if parameters[others[0].parameter].dtype == parameters[part.parameter].dtype:
                yield [*order[:place], Operation(kind, (*others, part)), *order[place + 1 :]]


def _mixes(one, other):
    if not one or not other:
        return [one + other]
    first = [[one[0], *mix] for mix in _mixes(one[1:], other)]
    return first + [[other[0], *mix] for mix in _mixes(one, other[1:])]
