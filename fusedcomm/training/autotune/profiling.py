"""Turns the first steps' times and the link's speed into a profile and a plan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from ...optimizers import state_of
from ...planning.plan import Plan
from ...planning.profile import Link, Parameter, Profile
from ...planning.search import least_budget, search
from ...runtime.probe import Speed
from ...transport.collective import Kind
from ..comm.wires import Wires
from ..optim.record import record_of
from ..params.param import Param
from ..schedule.access_log import Usage
from ..schedule.prefetch import LEAST_WINDOW_BYTES
from .times import Times

Allowed = Mapping[str, Sequence[str]]
# What a plan from shapes alone assumes: the seconds of forward for each weight, and the link.
_NOMINAL_CPU, _NOMINAL_GPU = (2e-9, Speed(5e-4, 1e9, 1e-4)), (1e-10, Speed(3e-5, 2e10, 5e-5))


class Goal(NamedTuple):
    """What the user asks of a plan."""

    shard: str  # A placement that all share, "mixed" or "auto".
    overlap_forward: bool
    plan: Plan | None  # To follow instead of searching.
    memory_limit_bytes: int | None
    budget_bytes: int | None
    allowed: Allowed  # The placements that "auto" may pick for each parameter.


def collectives(placements: Iterable[str]) -> list[Kind]:
    """Those that a step with these placements makes."""
    placed = set(placements)
    sharded: list[Kind] = ["reduce_scatter", "all_gather"]
    kinds = sharded if placed & {"optimizer", "parameters"} else []
    return ["all_reduce", *kinds] if "none" in placed or not kinds else kinds


def nominal(device: torch.device) -> tuple[float, Speed]:
    """In place of measurements: the seconds of a forward pass for each element, and the link."""
    return _NOMINAL_CPU if device.type == "cpu" else _NOMINAL_GPU


def in_merged_order(times: Times, usage: Usage) -> Times:
    """One step's times, spread over the layers of all steps. See Note [Merged order]."""
    entries = {entry.name: entry for entry in times.parameters}
    starts = sorted({entry.needed for entry in times.parameters} | {times.forward})
    lasted = {start: stop - start for start, stop in pairwise(starts)}
    typical = (times.forward or 1.0) / len(usage.layers)
    # No two layers may begin at once: the planner finds a weight's last use by its time.
    lengths = [
        max(lasted.get(entries[layer[0].name].needed, typical), typical / 100)
        for layer in usage.layers
    ]
    shares = [each / sum(lengths) for each in accumulate(lengths, initial=0.0)]
    forward, backward = times.forward or 1e-6, times.backward or 1e-6
    sharded = [
        replace(
            entries.pop(param.name),
            needed=forward * shares[number],
            released=forward * shares[usage.last[param]],
            ready=backward * (1 - shares[usage.earliest[param]]),
            layer=number,
        )
        for number, layer in enumerate(usage.layers)
        for param in layer
    ]
    # Uses of the others are not seen, so their gradients go last.
    others = [
        replace(entry, needed=forward, released=None, ready=backward, layer=-1)
        for entry in entries.values()
    ]
    return times._replace(parameters=(*sharded, *others), forward=forward, backward=backward)


def with_tables(times: Times, tables: Mapping[str, tuple[float, bool]]) -> Times:
    """`tables` has, by name, the share of rows that travel and whether a head is tied to them."""
    parameters = (
        replace(p, rows=tables[p.name][0], tied=tables[p.name][1]) if p.name in tables else p
        for p in times.parameters
    )
    return times._replace(parameters=tuple(parameters))


def choose_plan(profile: Profile, goal: Goal, placements: dict[str, str]) -> Plan:
    overlap, limit = goal.overlap_forward, goal.memory_limit_bytes
    if goal.shard != "auto":
        shard = placements if goal.shard == "mixed" else goal.shard
        plan = search(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
        if limit is None and 0 < (plan.memory_limit_bytes or 0) < LEAST_WINDOW_BYTES:
            limit = LEAST_WINDOW_BYTES
            plan = search(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)
        return plan
    budget = goal.budget_bytes
    if budget is not None:
        # Set-up has accepted it, by layers that it could only guess.
        budget = max(budget, least_budget(profile, goal.allowed, overlap_forward=overlap))
    return search(
        profile, shard="auto", overlap_forward=overlap, memory_limit_bytes=limit,
        budget_bytes=budget, allowed=goal.allowed,
    )  # fmt: skip


def make_profile(
    times: Times,
    speeds: dict[str, Speed],
    params: list[Param],
    optimizers: list[torch.optim.Optimizer],
    world: int,
    wires: Wires,
) -> Profile:
    trained = [param for param in params if param.trainable]
    stepped = sum(param.nbytes / (1 if param.shard is None else world) for param in trained)
    profile = Profile(
        times.parameters,
        times.forward,
        times.backward,
        times.optimizer * sum(param.nbytes for param in trained) / stepped,
        world,
        {kind: Link(speed.latency, speed.bytes_per_second) for kind, speed in speeds.items()},
        launch_seconds=max(speed.host_seconds for speed in speeds.values()),
        optimizer_copies=max((_state_copies(each, params) for each in optimizers), default=2.0),
        other_seconds=times.other,
        master_itemsize=max((p.master_dtype.itemsize for p in params if p.narrowed), default=None),
    )
    return wires.described(profile)


def least_budget_unobserved(
    params: list[Param],
    optimizers: list[torch.optim.Optimizer],
    world: int,
    goal: Goal,
    wires: Wires,
) -> int:
    """Before any step: each module is taken to be a layer, and to be used in its turn."""
    last = params[-1].module + 1.0
    parameters = tuple(
        Parameter(
            p.name, p.numel, p.dtype_name, p.dtype.itemsize, p.module, last - p.module, p.module,
            p.trainable,
        )
        for p in params
    )  # fmt: skip
    times, speeds = Times(parameters, last, last, 0.0), {"all_reduce": Speed(0.0, 1e9, 0.0)}
    profile = make_profile(times, speeds, params, optimizers, world, wires)
    return least_budget(profile, goal.allowed, overlap_forward=goal.overlap_forward)


def _state_copies(optimizer: torch.optim.Optimizer, params: list[Param]) -> float:
    """The size of its state in copies of the weights. Before it has any, as Adam's but for SGD."""
    state = state_of(optimizer)
    owned = params if record_of(optimizer).has_owners else []  # Their state is that of the whole.
    whole = {id(param.shard): param.numel * param.master_dtype.itemsize for param in owned}
    weights = sum(whole.get(id(t), t.nbytes) for t in state if isinstance(t, torch.Tensor))
    if weights:
        values = (
            value for own in state.values() if isinstance(own, dict) for value in own.values()
        )
        # Sparse state, which has no `nbytes`, counts as full.
        held = sum(v.numel() * v.itemsize for v in values if torch.is_tensor(v) and v.dim())
        return float(held / weights)
    if isinstance(optimizer, torch.optim.SGD):
        return float(any(group["momentum"] for group in optimizer.param_groups))
    return 2.0
