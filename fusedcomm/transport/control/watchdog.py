"""Ends a process that waits for its GPU behind a failed collective, and moves torch's own deadline.

Note [No abort]
The host does not wait for NCCL, so when a peer is lost the program may be blocked in a call such as
`loss.item()`, where no exception can reach it. Aborting the communicator would release it, but the
work queued behind the collective would then run on whatever lies in the buffers, and the program
could save that. So the process is ended with the GPU still blocked, as torch's watchdog would end
it minutes later. A program that has had the error and gets on with handling it is left alone.
"""

import contextlib
import logging
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from ... import _torch
from .. import streams
from ..bounded import within
from ..peers import Peers

MARGIN_SECONDS = 5.0
"""Our deadlines come this long before a backend's, since ours can name the rank at fault."""

_STILL_SECONDS = (
    2.5  # The program stands still this long before the GPU is asked, and as long after.
)
_GLANCES = 10
_SPARING_MODES = ("0", "2")  # Of TORCH_NCCL_ASYNC_ERROR_HANDLING, which then ends no process.
_log = logging.getLogger("fusedcomm")
_guarded: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()


def settle_timeout(peers: Peers, given: float | None) -> float:
    """The seconds that our waits may take: those given, or else the group's.

    If more are given than torch's watchdog allows the group's NCCL collectives, it is moved.
    """
    if given is None:
        limit = peers.timeout()
        return max(limit - MARGIN_SECONDS, limit / 2) if peers.has_nccl() else limit
    if peers.has_nccl() and (limit := peers.timeout()) < given:
        assert peers.group is not None
        try:
            _torch.set_gpu_timeout(peers.group, timedelta(seconds=given + MARGIN_SECONDS))
            _log.info("the group's NCCL timeout is raised from %g s to %g s", limit, given)
        except (AttributeError, RuntimeError) as error:
            warnings.warn(
                f"the group's NCCL timeout could not be raised to {given:g} s, and may end a wait "
                f"sooner: give it to init_process_group or fc.init too. The cause: {error}",
                stacklevel=2,
            )
    return given


def guard(group: "dist.ProcessGroup", cause: Callable[[], str | None]) -> None:
    """From now on, end the process if it blocks behind the group. See Note [No abort].

    Call it once the group's collectives may never finish. `cause` names the rank at fault.
    """
    spared = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") in _SPARING_MODES
    if spared or group in _guarded or (gpu := _gpu_of(group)) is None:
        return
    _guarded.add(group)
    arguments = weakref.ref(group), gpu, cause
    with contextlib.suppress(RuntimeError):  # An interpreter that is exiting may start no thread.
        threading.Thread(target=_watch, args=arguments, name="fc-watchdog", daemon=True).start()


def _gpu_of(group: "dist.ProcessGroup | None") -> torch.device | None:
    """Where its NCCL collectives run. None if it has none, or has been destroyed."""
    if group is None or group not in _torch.process_groups():
        return None
    peers = Peers.of(group)
    return peers.known_gpu() if peers.has_nccl() else None


def _watch(
    alive: "weakref.ref[dist.ProcessGroup]", gpu: torch.device, cause: Callable[[], str | None]
) -> None:
    finished = -1  # So many of the group's collectives are known to be over.
    while (group := alive()) is not None and _gpu_of(group):
        launched, group = _torch.count_gpu_collectives(group), None
        if (place := _await_standstill()) is None or launched == finished:
            continue
        try:
            within(_STILL_SECONDS, lambda: streams.drain(gpu))
            finished = launched
        except TimeoutError:
            if place == _main_place():
                _end(cause() or "a rank is lost")
        except RuntimeError:  # The GPU has failed, so the program's own wait raises.
            return


def _await_standstill() -> object:
    """The place where the main thread has stood for a while, or None as soon as it moves."""
    place = _main_place()
    for _ in range(_GLANCES):
        time.sleep(_STILL_SECONDS / _GLANCES)
        if place != _main_place():
            return None
    return place


def _main_place() -> object:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return (0, 0) if frame is None else (id(frame), frame.f_lasti)


def _end(cause: str) -> None:
    def say() -> None:
        _log.critical(
            "fusedcomm, rank %d: %s. This rank's GPU waits for a collective that cannot finish, "
            "so its process ends here.", dist.get_rank(), cause,
        )  # fmt: skip
        sys.stderr.flush()
        sys.stdout.flush()

    try:
        within(_STILL_SECONDS, say)  # The blocked thread may hold a lock that this needs.
    finally:
        os._exit(1)
