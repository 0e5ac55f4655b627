"""Makes a plan from a profile."""

from . import ordering, rules
from .machine import Machine
from .placement import Shard
from .plan import Plan
from .profile import Profile, checked_profile


def search(
    profile: Profile,
    *,
    shard: Shard = "none",
    overlap_forward: bool = False,
    memory_limit_bytes: int | None = None,
    world: int | None = None,
) -> Plan:
    """The best plan found for `world` ranks, by default the profile's.

    `shard` is a mode, or maps every parameter's name to its placement. With sharded weights and no
    limit, the plan gets a small window as its limit.
    """
    profile = checked_profile(profile).at_world(world)
    mode, placements, limit = rules.checked_mode(shard, memory_limit_bytes, profile.parameters)
    machine = Machine(profile, placements, overlap_forward)
    if machine.fetches:
        rules.check_limit(machine.course, limit)
        limit = ordering.default_limit(machine) if limit is None else limit
    return Plan(mode, profile.parameters, ordering.best_order(machine, limit), limit, placements)
