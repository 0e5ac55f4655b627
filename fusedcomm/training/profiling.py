"""Turns the first steps' times and the link's speed into a profile and a plan."""

import os
from dataclasses import replace

import torch

from ..planning.plan import Plan
from ..planning.profile import Link, Profile
from ..planning.search import search
from ..scheduler.probe import Speed
from .options import Options
from .recorder import Times

# How often a step moves every parameter, by collective.
_TRIPS = {
    "none": {"all_reduce": 1},
    "optimizer": {"reduce_scatter": 1, "all_gather": 1},
    "parameters": {"reduce_scatter": 1, "all_gather": 2},
}


def choose_plan(
    times: Times, speeds: dict[str, Speed], options: Options, device: torch.device, world: int
) -> tuple[Profile, Plan]:
    shard, overlap, limit = options.shard, options.overlap_forward, options.memory_limit_bytes
    profile = make_profile(times, speeds, shard, world, options.wire_dtype)
    if shares_cores(device, world):
        profile = slowed_by_link(profile, speeds, shard, overlap)
    return profile, search(profile, shard=shard, overlap_forward=overlap, memory_limit_bytes=limit)


def make_profile(
    times: Times,
    speeds: dict[str, Speed],
    shard: str,
    world: int,
    wire_dtype: torch.dtype | None,
) -> Profile:
    return Profile(
        times.parameters,
        times.forward,
        times.backward,
        times.optimizer * (1 if shard == "none" else world),
        world,
        {kind: Link(speed.latency, speed.bytes_per_second) for kind, speed in speeds.items()},
        launch_seconds=max(speed.host_seconds for speed in speeds.values()),
        wire_itemsize=wire_dtype.itemsize if wire_dtype else None,
    )


def shares_cores(device: torch.device, world: int) -> bool:
    """Whether gloo's threads have no core of their own, and so take their time from compute."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    return device.type == "cpu" and ranks_here * torch.get_num_threads() >= (cores or 1)


def slowed_by_link(
    profile: Profile, speeds: dict[str, Speed], shard: str, overlap: bool
) -> Profile:
    """The observed steps ran with the link idle. Under a plan it runs beside them."""
    trained = [p for p in profile.parameters if p.trainable]
    sizes = {
        "all_gather": sum(
            p.nbytes for p in (profile.parameters if shard == "parameters" else trained)
        ),
        "reduced": sum(p.numel * profile.reduced_itemsize(p) for p in trained),
    }
    both = overlap or shard == "parameters"
    taken = 0.0
    for kind, trips in _TRIPS[shard].items():
        if both or kind != "all_gather":
            nbytes = sizes.get(kind, sizes["reduced"])
            taken += speeds[kind].busy * trips * nbytes / speeds[kind].bytes_per_second
    beside = profile.backward_seconds + (profile.forward_seconds if both else 0.0)
    busy = min(max(speed.busy for speed in speeds.values()), 0.5)
    # The link takes its share only for as long as it runs beside compute.
    factor = min(1 + taken / beside, 1 / (1 - busy)) if beside else 1.0
    early = factor if both else 1.0
    parameters = tuple(
        replace(
            p,
            needed=p.needed * early,
            released=p.released and p.released * early,
            ready=p.ready * factor,
        )
        for p in profile.parameters
    )
    return replace(
        profile,
        parameters=parameters,
        forward_seconds=profile.forward_seconds * early,
        backward_seconds=profile.backward_seconds * factor,
    )
