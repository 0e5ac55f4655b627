"""Gives the ranks of each restart under torchrun their own part of its store.

Note [Attempts]
torchrun keeps one store through all restarts, so a rank that is early would read the address of a
dead one. Its count of restarts is no help, since each machine has its own. So rank 0 opens a new
attempt, and closes it once all have entered. The others enter whichever is the latest, unless it is
closed. An old one that is still open will never be closed, so they move on when the next appears.
"""

import itertools
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ...errors import DeadlineError
from ..launchers import Launch

_LATEST = "fusedcomm/attempts"
_MOST_PAUSE = 0.5
_starts = itertools.count()


def fresh_store(launch: Launch, limit: timedelta) -> Any:
    """None if the store is sure to be new, and torch may as well make it.

    That of a group which was destroyed lives on for as long as anything refers to the group.
    """
    if not next(_starts) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    store, _, _ = next(dist.rendezvous("env://", launch.rank, launch.world, timeout=limit))
    return enter(store, launch.rank, launch.world, limit.total_seconds())


def enter(store: Any, rank: int, world: int, seconds: float) -> Any:
    """See Note [Attempts]."""
    entered = None
    if rank == 0:
        entered = dist.PrefixStore(f"{_LATEST}/{store.add(_LATEST, 1)}", store)
        for _ in _polls(seconds):
            if (others := entered.add("entered", 0)) == world - 1:
                entered.set("closed", "1")
                return entered
        raise DeadlineError(
            f"timeout after {seconds:g} s: only {others + 1} of {world} ranks have called fc.init"
        )
    seen = 0
    for _ in _polls(seconds):
        latest = store.add(_LATEST, 0)
        if entered is not None and entered.check(["closed"]):
            return entered
        if latest != seen:
            seen, attempt = latest, dist.PrefixStore(f"{_LATEST}/{latest}", store)
            if not attempt.check(["closed"]):
                entered = attempt
                entered.add("entered", 1)
    raise DeadlineError(f"timeout after {seconds:g} s: not all {world} ranks have called fc.init")


def _polls(seconds: float) -> Iterator[None]:
    """Pauses grow with the wait, so polls are few."""
    began = time.monotonic()
    yield
    while (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.001 + waited / 4, _MOST_PAUSE))
        yield
