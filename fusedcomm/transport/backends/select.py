"""Picks the backend for a group and a device, and runs small blocking exchanges on it."""

import json
from collections.abc import Callable
from typing import Any

import torch

from ...errors import InputError
from ..collective import Backend, Collective, LocalBackend
from ..peers import Peers
from . import claims
from .gloo import GlooBackend
from .nccl import NcclBackend


def backend_for(
    peers: Peers,
    device: torch.device,
    gloo: Callable[[], Backend] | None = None,
    owner: object = None,
) -> Backend:
    """`gloo` gives a backend on a private group, to use instead of the caller's own gloo.

    `owner` is the scheduler that asks, if one does. It has a stream of its own for NCCL to run on.
    """
    if peers.group is not None and peers.uses_nccl(device):
        claims.check_free(peers, device, but=owner)
        peers.use(device)
        return NcclBackend(peers.group, inline=owner is not None)
    if peers.world == 1:
        return LocalBackend()
    if gloo is not None:
        return gloo()
    if not has_gloo(peers):
        raise InputError(
            f"expected tensors on a device that the group serves ({peers.backends()}), got "
            f'{device}; fc.init() and backend="cpu:gloo,cuda:nccl" serve both'
        )
    return GlooBackend(peers.group)


def has_gloo(peers: Peers) -> bool:
    return peers.backends().get("cpu") == "gloo"


def device_for_notes(peers: Peers) -> torch.device:
    """Where to exchange what the hosts will read: on the hosts, if the group lets them."""
    return torch.device("cpu") if has_gloo(peers) else peers.main_device()


def gather_json(peers: Peers, value: object) -> list[Any]:
    """Every rank's value. The host waits for it. Nothing is unpickled."""
    device = device_for_notes(peers)
    backend = backend_for(peers, device)

    def gather(own: torch.Tensor) -> torch.Tensor:
        rows = torch.empty(peers.world, own.numel(), dtype=own.dtype, device=device)
        backend.start(Collective("all_gather", own.to(device), rows))()
        return rows.cpu()

    text = json.dumps(value).encode()
    longest = int(gather(torch.tensor([len(text)], device="cpu")).max())
    rows = gather(torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))
    return [json.loads(row.numpy().tobytes()) for row in rows]
