"""Predicts step time and memory: for a plan, for stock DDP, and at best.

Every rank is equally fast, and the link carries one operation at a time. Padding of shards is not
counted.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from . import rules
from .cost import memory
from .cost.baselines import BUCKET_CAPS_MB, ddp_buckets, fsdp2_order, in_blocks
from .cost.bound import least_seconds
from .cost.machine import Machine, Trace
from .events import Events
from .fields import PlanError, amount, wrong
from .operation import Operation
from .placement import Shard, spread
from .plan import Plan
from .profile import Profile, as_for_peers, checked_profile


class Span(NamedTuple):
    what: str
    start: float
    stop: float


@dataclass(frozen=True)
class Prediction:
    """One step on one rank.

    `peak_bytes` counts weights, gradients, optimizer state and buffers, but no activations.
    `peak_whole_bytes` is the part that `memory_limit_bytes` bounds. `compute_lane` has the passes
    and the waits between them; `link_lane` has the plan's operations, in the plan's order, and both
    halves of an all-reduce that has two. The lanes show a step's last pass.
    """

    step_seconds: float
    compute_seconds: float
    link_seconds: float
    peak_bytes: int
    peak_whole_bytes: int
    compute_lane: tuple[Span, ...] = field(repr=False)
    link_lane: tuple[Span, ...] = field(repr=False)

    @property
    def exposed_seconds(self) -> float:
        """What communication adds to the step: waits and launches."""
        return self.step_seconds - self.compute_seconds


def simulate(
    plan: Plan,
    profile: Profile,
    *,
    shard: Shard | None = None,
    overlap_forward: bool = False,
    world: int | None = None,
) -> Prediction:
    """`overlap_forward` changes nothing for shard="parameters", which always overlaps.

    The plan has its placements, so `shard` only checks that they are the expected ones.
    """
    if not isinstance(plan, Plan):
        raise wrong("plan", "a Plan, such as Plan.load(path) returns", plan)
    if plan.parameters != checked_profile(profile).parameters:
        plan.check(profile)
    expected = plan.placements if shard is None else spread(shard, plan.parameters)
    for p, planned, asked in zip(plan.parameters, plan.placements, expected):
        if planned != asked:
            raise PlanError(f'shard: the plan places {p.name!r} as "{planned}", not as "{asked}"')
    machine = Machine(profile.at_world(world), plan.placements, overlap_forward)
    return _predict(machine, plan.operations, plan.memory_limit_bytes, plan.unhalved)


def simulate_ddp(
    profile: Profile, *, bucket_cap_mb: float | None = None, world: int | None = None
) -> Prediction:
    """Stock DDP on the same link, with the same cost per launch, and no cast on the wire."""
    if bucket_cap_mb is not None:
        bucket_cap_mb = amount(bucket_cap_mb, "bucket_cap_mb")
    plain = as_for_peers(checked_profile(profile).at_world(world))
    buckets = ddp_buckets(plain.parameters, bucket_cap_mb)
    return _predict(Machine(plain, "none", False), buckets, None)


def simulate_fsdp2(profile: Profile) -> Prediction:
    """With each block wrapped, and collectives that waste no bytes, as on NCCL."""
    plain = as_for_peers(replace(profile, parameters=tuple(in_blocks(profile.parameters))))
    order, limit = fsdp2_order(plain.parameters)
    machine = Machine(plain, "parameters", False)
    return _predict(machine, order, limit if machine.launches(order, limit) else None)


def tune_ddp(profile: Profile, *, world: int | None = None) -> tuple[float | None, Prediction]:
    """The best `bucket_cap_mb`: the largest of equals, or None if none beats DDP's default."""
    caps = [BUCKET_CAPS_MB[0], *reversed(BUCKET_CAPS_MB[1:])]
    tried = [(cap, simulate_ddp(profile, bucket_cap_mb=cap, world=world)) for cap in caps]
    return min(tried, key=lambda entry: round(entry[1].step_seconds, 9))


def lower_bound(
    profile: Profile,
    *,
    shard: Shard = "none",
    overlap_forward: bool = False,
    memory_limit_bytes: int | None = None,
    world: int | None = None,
) -> float:
    """Seconds per step that no plan for this mode can beat."""
    parameters = checked_profile(profile).parameters
    _, placements, limit = rules.checked_mode(shard, memory_limit_bytes, parameters)
    rules.check_limit(Events(parameters, placements), limit)
    return least_seconds(Machine(profile.at_world(world), placements, overlap_forward), limit)


def _predict(
    machine: Machine, operations: Sequence[Operation], limit: int | None, unhalved: int = 0
) -> Prediction:
    launches = machine.launches(operations, limit, unhalved)
    assert launches is not None  # The plan has been checked.
    trace = Trace([(0.0, 0.0)] * len(launches.order), [])
    step = machine.play(launches, trace=trace)
    transfers = sorted(zip(launches.order, trace.transfers))
    whole = launches.peak_whole_bytes
    if not machine.fetches:
        whole = sum(p.nbytes for p in machine.parameters)
    return Prediction(
        step_seconds=step,
        compute_seconds=machine.compute + machine.unsent,
        link_seconds=sum(launches.seconds),
        peak_bytes=memory.peak_bytes(machine, operations, launches),
        peak_whole_bytes=whole,
        compute_lane=_compute_lane(machine, trace),
        link_lane=tuple(Span(operations[k].kind, *times) for k, times in transfers),
    )


def _compute_lane(machine: Machine, trace: Trace) -> tuple[Span, ...]:
    spans: list[Span] = []
    now = done = 0.0

    def add(what: str, seconds: float) -> None:
        nonlocal now
        if seconds > 0:
            start = spans.pop().start if spans and spans[-1].what == what else now
            now += seconds
            spans.append(Span(what, start, now))

    pauses = [(what, machine.times[event], seconds) for what, event, seconds in trace.pauses]
    for what, reached, seconds in [*pauses, ("wait", machine.compute, 0.0)]:
        for phase, end in machine.phases:
            add(phase, min(end, reached) - done)
            done = max(done, min(end, reached))
        add(what, seconds)
    return tuple(spans)
