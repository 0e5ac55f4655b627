"""Keeps two parts of a program from launching on NCCL in an order that ranks may not share.

An agreed-order scheduler launches whenever its thread likes. Another launch beside it could come
before it on one rank and after it on the next, and equal-sized collectives would swap in silence.
"""

import weakref
from typing import Protocol

import torch

from ..errors import FusedCommError
from .peers import Peers


class Claimant(Protocol):
    def outstanding(self, device: torch.device) -> str | None:
        """The name of something that it may still launch on the device."""


_claimants: list[weakref.ref[Claimant]] = []  # Replaced whole, so that threads need no lock.
_spoilt: "weakref.WeakKeyDictionary[object, str]" = weakref.WeakKeyDictionary()


def claim(claimant: Claimant) -> None:
    global _claimants
    _claimants = [*(each for each in _claimants if each()), weakref.ref(claimant)]


def spoil(peers: Peers, reason: str) -> None:
    """A failure may have left some ranks with more launches on the communicator than others."""
    if peers.world > 1:
        _spoilt[peers.group] = reason


def spoilt(peers: Peers) -> bool:
    return peers.group is not None and peers.group in _spoilt


def check_free(peers: Peers, device: torch.device, but: object = None) -> None:
    """Call before a launch on NCCL."""
    if spoilt(peers):
        raise FusedCommError(
            "this group's NCCL communicator may be out of step, and must be made anew, after an "
            f"earlier failure: {_spoilt[peers.group]}"
        )
    for reference in _claimants:
        claimant = reference()
        if claimant is not None and claimant is not but and (name := claimant.outstanding(device)):
            raise FusedCommError(
                f"a Scheduler still has {name} outstanding on {device}, and NCCL needs one launch "
                "order on all ranks: wait for its handles before any other collective"
            )
