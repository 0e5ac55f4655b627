"""Picks groups, partitions and order."""

from . import rules, sharded
from .baselines import BUCKET_CAPS_MB, ddp_buckets, per_layer
from .machine import Machine
from .plan import Plan
from .profile import Profile, checked_profile


def search(
    profile: Profile,
    *,
    shard: str = "none",
    overlap_forward: bool = False,
    memory_limit_bytes: int | None = None,
    world: int | None = None,
) -> Plan:
    shard, limit = rules.checked_mode(shard, memory_limit_bytes)
    machine = Machine(checked_profile(profile).at_world(world), shard, overlap_forward)
    if shard == "parameters":
        limit = sharded.least_window(machine.course) if limit is None else limit
        rules.check_limit(machine.course, limit)
        candidates = [sharded.Builder(machine, limit).build(sharded.Recipe())]
    else:
        candidates = [per_layer(profile.parameters, shard)]
        if shard == "none":
            candidates += [ddp_buckets(profile.parameters, cap) for cap in BUCKET_CAPS_MB]
    best = min(candidates, key=lambda operations: machine.seconds(operations, limit))
    return Plan(shard, profile.parameters, tuple(best), limit)
