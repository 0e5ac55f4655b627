"""A step time that no plan can beat."""

import heapq
from math import inf

from .machine import Machine
from .operation import members


def least_seconds(machine: Machine, limit: int | None) -> float:
    """Each kind's operations hold up compute in a stretch of their own, so the delays add up."""
    if machine.shard == "none":
        return machine.compute + _delay(machine, "all_reduce")
    regathered = 0
    if limit is not None:  # At most the limit is still whole when backward begins.
        regathered = max(0, sum(p.nbytes for p in machine.parameters) - limit)
    backward = _delay(machine, "reduce_scatter", regathered)
    return machine.compute + _delay(machine, "gather") + backward


def _delay(machine: Machine, kind: str, regathered: int = 0) -> float:
    """Compute pays for one launch per dtype, and for one launch and the least possible lateness."""
    indices = members(machine.parameters, machine.shard, kind)
    link, launch = machine.links[kind], machine.profile.launch_seconds
    jobs = []
    for index in indices:
        at, due = machine.window(kind, index)
        nbytes = machine.parameters[index].numel * machine.width(kind, index)
        jobs.append((machine.times[at], machine.times[due], nbytes / link.bytes_per_second))
    if regathered and jobs:
        seconds = regathered / machine.links["regather"].bytes_per_second
        jobs.append((machine.profile.forward_seconds, machine.times[-1], seconds))
    latency = min(link.latency, machine.links["regather"].latency) if regathered else link.latency
    dtypes = len({machine.parameters[index].dtype for index in indices})
    return max(dtypes * launch, launch + latency + _lateness(jobs))


def _lateness(jobs: list[tuple[float, float, float]]) -> float:
    """Jobs are (release, deadline, seconds).

    Earliest deadline first, with free interruptions, makes the worst lateness least (Jackson's
    rule). A plan can only do worse, since each of its interruptions costs a latency.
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
