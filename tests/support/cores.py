"""Keeps a pytest worker's ranks on one core, where there are no more cores than workers.

Tiny models send a message every few hundred microseconds. Across busy cores, each wakes a thread
that preempts another, and gloo spins on the lock that the other holds. On one core and as batch
jobs, threads run until they block.
"""

import os
import sys
from typing import NamedTuple


class Scheduling(NamedTuple):
    cores: set[int]
    policy: int


def current():
    if sys.platform != "linux":
        return None
    return Scheduling(os.sched_getaffinity(0), os.sched_getscheduler(0))


def of_this_worker():
    now = current()
    if now is None or int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)) < len(now.cores):
        return now
    number = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    return Scheduling({sorted(now.cores)[number % len(now.cores)]}, os.SCHED_BATCH)


def apply(scheduling):
    """To this thread, and so to the threads and processes that it starts."""
    if scheduling != current():
        os.sched_setaffinity(0, scheduling.cores)
        os.sched_setscheduler(0, scheduling.policy, os.sched_param(0))
