"""A step time that no plan can beat."""

import heapq
from math import inf

from .machine import Machine

_Job = tuple[float, float, float]  # Release, deadline and seconds on the link.


def least_seconds(machine: Machine, limit: int | None) -> float:
    """Gathers are launched once every reduce-scatter has arrived, so their delays add up.

    All-reduces may run beside either. Without overlap they belong to backward.
    """
    regathered = 0
    if limit is not None and machine.fetches:  # At most the limit is whole when backward begins.
        regathered = max(0, sum(machine.events.nbytes) - limit)
    reductions = ("reduce_scatter",) if machine.overlap else ("reduce_scatter", "all_reduce")
    delay = _delay(machine, reductions, regathered) + _delay(machine, ("gather",), 0)
    if machine.overlap:
        everything = ("reduce_scatter", "all_reduce", "gather")
        delay = max(delay, _delay(machine, everything, regathered))
    return machine.compute + machine.unsent + delay


def _delay(machine: Machine, kinds: tuple[str, ...], regathered: int) -> float:
    """Compute pays for one launch per dtype, and for one launch and the least possible lateness."""
    jobs: list[_Job] = []
    sorts = set()
    for kind in kinds:
        for index in machine.members(kind):
            p, (at, due) = machine.parameters[index], machine.window(kind, index)
            seconds = p.numel * machine.width(kind, index) / machine.links[kind].bytes_per_second
            jobs.append((machine.times[at], machine.times[due], seconds))
            sorts.add((kind, machine.placements[index], p.dtype))
    if not jobs:
        return 0.0
    latency = min(machine.links[kind].latency for kind, _, _ in sorts)
    if regathered:
        link = machine.links["regather"]
        jobs.append((0.0, machine.times[machine.turn], regathered / link.bytes_per_second))
        latency = min(latency, link.latency)
    launch = machine.profile.launch_seconds
    return max(len(sorts) * launch, launch + latency + _lateness(jobs))


def _lateness(jobs: list[_Job]) -> float:
    """Earliest deadline first, with free interruptions, makes the worst lateness least.

    That is Jackson's rule. A plan can only do worse, since each interruption costs it a latency.
    """
    jobs = sorted(jobs, reverse=True)
    waiting: list[tuple[float, float]] = []
    now, worst = 0.0, -inf
    while jobs or waiting:
        if not waiting:
            now = max(now, jobs[-1][0])
        while jobs and jobs[-1][0] <= now:
            heapq.heappush(waiting, jobs.pop()[1:])
        deadline, seconds = heapq.heappop(waiting)
        if jobs and now + seconds > jobs[-1][0]:
            heapq.heappush(waiting, (deadline, now + seconds - jobs[-1][0]))
            now = jobs[-1][0]
        else:
            now += seconds
            worst = max(worst, now - deadline)
    return worst
