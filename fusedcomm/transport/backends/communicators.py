"""Makes NCCL communicators for subgroups of ranks, and takes all communicators down at exit."""

import contextlib
import functools
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ... import _torch
from .. import bounded, streams
from ..collective import Subgroup
from ..peers import Peers

_T = TypeVar("_T")
_ABORT_SECONDS = 10.0
_SPARE_THREADS = 6  # For four subgroups, a shutdown that is left behind, and a call to the store.
_abandoned: "dict[dist.ProcessGroup, torch.device]" = {}


def connect(
    peers: Peers,
    subgroup: Subgroup,
    store: Any,
    device: torch.device,
    seconds: float,
    hopeless: Callable[[], object],
) -> "dist.ProcessGroup":
    """A group of the subgroup's ranks, with the GPU and the NCCL options of the peers' group.

    The subgroup's ranks call it, and `store` is theirs alone. NCCL would wait without end for one
    that is lost, hence `hopeless`.
    """
    group, limit = peers.group, timedelta(seconds=seconds)
    assert group is not None
    make = functools.partial(_torch.subgroup, group, subgroup.ranks, store, device, limit)
    prepare_exit()
    return bounded.within(seconds, _on(device, make), hopeless)


def close(group: "dist.ProcessGroup", device: torch.device, failed: bool = False) -> None:
    """Free one from `connect`. One that has `failed` stays until exit: see Note [No abort]."""
    if failed:
        _abandoned[group] = device
    else:
        group.shutdown()


def prepare_exit() -> None:
    """Call it whenever a communicator has been made: at exit, each may need a thread."""
    bounded.reserve(len(_torch.process_groups()) + _SPARE_THREADS)


def abort_abandoned() -> None:
    """At exit. They share streams with the program's own communicators, so those go with them."""
    if _abandoned:
        _abort_all(next(iter(_abandoned.values())))


def leave(
    device: torch.device, seconds: float, failing: bool, hopeless: Callable[[], object]
) -> None:
    """Take down every group as the process exits.

    A shutdown delivers what is still queued, on the GPU or with NCCL's proxy thread, which a slower
    peer needs. But it can wait for ever on a peer that has failed, and an abort cannot.
    """
    if not failing and streams.Moment(device).wait(seconds, hopeless):
        with contextlib.suppress(RuntimeError, TimeoutError):
            return bounded.within(seconds, _on(device, dist.destroy_process_group), hopeless)
    _abort_all(device)


def _abort_all(device: torch.device) -> None:
    """An abort waits for its stream, which a stuck kernel of another communicator may block.

    So all are aborted at once, each by a thread. torch means to do so in one group call of NCCL's,
    but ProcessGroupNCCL2 opens none.
    """
    groups = [*_abandoned, *_torch.process_groups()]
    _abandoned.clear()
    with contextlib.suppress(RuntimeError):
        aborts = [bounded.in_thread(_on(device, group.abort)) for group in groups]
        if not futures.wait(aborts, _ABORT_SECONDS).not_done and dist.is_initialized():
            _torch.abort_groups()  # It is left to forget them, which ends gloo's threads.


def _on(device: torch.device, call: Callable[[], _T]) -> Callable[[], _T]:
    """The call, for a new thread, which would otherwise open a context on GPU 0."""

    def adopting() -> _T:
        streams.adopt(device)
        return call()

    return adopting
