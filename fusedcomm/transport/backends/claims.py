"""Keeps two parts of a program from launching on NCCL in an order that ranks may not share.

An agreed-order scheduler launches whenever its thread likes. Another launch beside it could come
before it on one rank and after it on the next, and equal-sized collectives would swap in silence.
So such a launch raises instead. Ours ask `check_free`. The program's own are stopped by a hook on
each process group, and where torch has no such hooks, `Tally` finds them afterwards.
"""

import weakref
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ... import _torch
from ...errors import FusedCommError
from ..control import watchdog
from ..peers import Peers
from . import nccl


class Claimant(Protocol):
    def outstanding(self, device: torch.device) -> str | None:
        """The name of something that it may still launch on the device."""

    def is_launching(self) -> bool:
        """Whether the calling thread is the one that launches for it."""


_claimants: list[weakref.ref[Claimant]] = []  # Replaced whole, so that threads need no lock.
_spoilt: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()
_hooked: "weakref.WeakSet[dist.ProcessGroup]" = weakref.WeakSet()
_HOOK_ID = 0x66757365  # Any number that other users of the group's hooks are unlikely to pick.
_ADVICE = (
    "NCCL needs one launch order on all ranks: wait for its handles before any other collective"
)


def claim(claimant: Claimant) -> None:
    global _claimants
    _claimants = [*(each for each in _claimants if each()), weakref.ref(claimant)]


def spoil(peers: Peers, reason: str) -> None:
    """A failure may have left some ranks with more launches on the communicator than others."""
    if peers.group is not None and peers.world > 1:
        _spoilt[peers.group] = reason
        watchdog.guard(peers.group, lambda: reason)


def spoilt(peers: Peers) -> bool:
    return peers.group is not None and peers.group in _spoilt


def check_free(peers: Peers, device: torch.device, but: object = None) -> None:
    """Call before a launch on NCCL."""
    if spoilt(peers):
        raise FusedCommError(
            "this group's NCCL communicator may be out of step, and must be made anew, after an "
            f"earlier failure: {_spoilt[peers.group]}"
        )
    _check_unclaimed(device, but)


def hook_groups() -> bool:
    """Make a GPU collective on any group raise while a claimant is busy. False if torch cannot."""
    if not hasattr(dist.ProcessGroup, "register_pre_hook"):
        return False
    for group in _torch.process_groups():
        if group not in _hooked:
            _hooked.add(group)
            if Peers.of(group).has_nccl():
                group.register_pre_hook(_HOOK_ID, _before_collective)
    return True


class Tally:
    """Finds collectives that the program has made since, as the groups' counts less our own."""

    def __init__(self) -> None:
        self._counts = self._read()

    def check(self, name: str) -> None:
        """From any thread, while the claimant has had something outstanding all along."""
        if any(count > self._counts.get(key, 0) for key, count in self._read().items()):
            raise FusedCommError(
                f"the program made a collective call while a Scheduler had {name} outstanding, and "
                f"its result may be wrong. {_ADVICE}"
            )

    def _read(self) -> dict[int, int]:
        on_nccl = (each for each in _torch.process_groups() if Peers.of(each).has_nccl())
        return {id(g): _torch.count_gpu_collectives(g) - nccl.launched_on(g) for g in on_nccl}


def _before_collective(call: Any) -> None:
    tensors = call.input_tensors or call.output_tensors
    if tensors or call.name.name == "BARRIER":  # Only torch 2.16 tells a barrier's device.
        device = tensors[0].device if tensors else getattr(call, "device", torch.device("cuda"))
        claimants = filter(None, (reference() for reference in _claimants))
        _check_unclaimed(device, next((each for each in claimants if each.is_launching()), None))


def _check_unclaimed(device: torch.device, but: object) -> None:
    for reference in _claimants:
        claimant = reference()
        if claimant is not None and claimant is not but and (name := claimant.outstanding(device)):
            raise FusedCommError(
                f"a Scheduler still has {name} outstanding on {device}, and {_ADVICE}"
            )
