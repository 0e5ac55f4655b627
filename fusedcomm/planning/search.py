"""Makes a plan from a profile."""

import contextlib
import gc
from collections.abc import Iterator
from math import inf

from . import rules
from .cost.machine import Machine
from .fields import PlanError
from .placement import Shard, mode_of
from .plan import Plan
from .profile import Profile, checked_profile
from .solver import ordering
from .solver.choosing import Allowed, Chooser
from .solver.moves import Order


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A search makes millions of tuples and no cycles, and a collection walks all of torch too."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collections()
def search(
    profile: Profile,
    *,
    shard: Shard = "none",
    overlap_forward: bool = False,
    memory_limit_bytes: int | None = None,
    budget_bytes: int | str | None = None,
    allowed: Allowed | None = None,
    world: int | None = None,
) -> Plan:
    """The best plan found for `world` ranks, by default the profile's.

    `shard` is a mode, or maps every parameter's name to its placement. With sharded weights and no
    limit, the plan gets a small window as its limit.

    shard="auto" picks the placements and the limit, for the fastest step whose predicted memory is
    within `budget_bytes`. `allowed` narrows the placements of the parameters that it names, and
    `memory_limit_bytes` is then the highest limit to pick.
    """
    profile = checked_profile(profile).at_world(world)
    if shard == "auto":
        budget = rules.checked_size(budget_bytes, "budget_bytes")
        ceiling = rules.checked_size(memory_limit_bytes, "memory_limit_bytes")
        chooser = Chooser(profile, allowed, overlap_forward, ceiling)
        best = chooser.fastest(inf if budget is None else budget)
        machine = Machine(profile, best.placements, overlap_forward)
        return _plan(mode_of(best.placements), machine, best.order, best.limit)
    for name, value in (("budget_bytes", budget_bytes), ("allowed", allowed)):
        if value is not None:
            raise PlanError(f'{name} needs shard="auto"')
    mode, placements, limit = rules.checked_mode(shard, memory_limit_bytes, profile.parameters)
    machine = Machine(profile, placements, overlap_forward)
    if machine.fetches:
        rules.check_limit(machine.events, limit)
        limit = ordering.default_limit(machine) if limit is None else limit
    return _plan(mode, machine, ordering.best_order(machine, limit), limit)


def _plan(mode: str, machine: Machine, order: Order, limit: int | None) -> Plan:
    unhalved = ordering.best_unhalved(machine, order, limit)
    return Plan(mode, machine.parameters, order, limit, machine.placements, unhalved)


def least_budget(
    profile: Profile, allowed: Allowed | None = None, *, overlap_forward: bool | None = None
) -> int:
    """The least `budget_bytes` that shard="auto" accepts: by default, with overlap or without."""
    modes = (False, True) if overlap_forward is None else (overlap_forward,)
    choosers = (Chooser(checked_profile(profile), allowed, overlap, None) for overlap in modes)
    return max(chooser.leanest().peak_bytes for chooser in choosers)
