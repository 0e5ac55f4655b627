"""Makes and ends gloo groups. A large one connects lazily: see Note [Few connections]."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..bounded import within
from ..collective import Subgroup
from ..peers import Peers, neighbours

_T = TypeVar("_T")

MESH_RANKS = 8
# Just below the tags of gloo.py and uneven.py.
_UNUSED_TAG, _GREETING_TAG = (1 << 30) - 1, (1 << 30) - 4
_LAZY = "TORCH_GLOO_LAZY_INIT"
# Of each group that we made lazy: its timeout, and the ranks it is connected to.
_lazy: "weakref.WeakKeyDictionary[object, tuple[float, set[int]]]" = weakref.WeakKeyDictionary()


def private_group(store: Any, name: str, peers: Peers, timeout: float) -> Any:
    """Connect a gloo group that torch.distributed does not know of.

    Only its members take part in making it, and `destroy_process_group` leaves it alone.
    """
    own = dist.PrefixStore(name, store)
    with _polite_threads(), lazily(peers.world):
        group = dist.ProcessGroupGloo(own, peers.rank, peers.world, timedelta(seconds=timeout))
    connect_neighbours(group, timeout)
    return group


@contextlib.contextmanager
def lazily(world: int) -> Iterator[None]:
    """A large group made in this block connects two ranks when they first exchange something."""
    ours = world > MESH_RANKS and _LAZY not in os.environ
    if ours:
        os.environ[_LAZY] = "1"
    try:
        yield
    finally:
        if ours:
            os.environ.pop(_LAZY, None)


def connect_neighbours(group: Any, timeout: float) -> None:
    """Of a group made `lazily`. Collectives need no others, so none of them has to connect."""
    if group.size() > MESH_RANKS:
        peers = neighbours(group.rank(), group.size())
        within(timeout, lambda: _greet(group, peers))
        _lazy[group] = timeout, set(peers)


def connect_subgroup(group: Any, subgroup: Subgroup) -> None:
    """As `connect_neighbours`, for the collectives of a subgroup."""
    near = (
        range(subgroup.size)
        if subgroup.size <= MESH_RANKS
        else neighbours(subgroup.own, subgroup.size)
    )
    if is_lazy(group):
        timeout, connected = _lazy[group]
        peers = [subgroup.ranks[each] for each in near if each != subgroup.own]
        within(timeout, lambda: _greet(group, peers))
        connected.update(peers)


def is_lazy(group: Any) -> bool:
    return group is not None and group in _lazy


def is_connected(group: Any, peers: Collection[int]) -> bool:
    return not is_lazy(group) or _lazy[group][1].issuperset(peers)


def reaching(group: Any, peers: Collection[int], post: Callable[[], _T]) -> _T:
    """Run `post`, which starts messages to or from `peers`.

    Some versions of gloo wait without end for a lost rank to connect.
    """
    if is_connected(group, peers):
        return post()
    timeout, connected = _lazy[group]
    result = within(timeout, post)
    connected.update(peers)
    return result


def abort(group: Any) -> None:
    """Close a private group's connections, which ends every wait on it, here and at the peers.

    gloo has no call for this, but does it when a receive times out.
    """
    connected = set(_lazy[group][1] if is_lazy(group) else range(group.size()))
    for peer in connected - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))


def _greet(group: Any, peers: list[int]) -> None:
    works = [
        start([torch.zeros(1, device="cpu")], peer, _GREETING_TAG)
        for peer in peers
        for start in (group.recv, group.send)
    ]
    for work in works:
        work.wait()


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started in this block do not preempt another when they wake.

    On a busy core, gloo's socket thread preempts the very thread that holds the lock it needs, and
    then spins for the rest of its time slice.
    """
    changed = False
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:  # 0 is this thread, not the process.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
