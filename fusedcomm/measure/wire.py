"""Sets the link's rate from the measured compute, which gives like ratios on any machine."""

import torch
import torch.distributed as dist

from . import network, together
from .train import Contender, step_times

_TCP_SHARE = 1448 / 1514  # Of an Ethernet frame. Headers take the rest of the line's rate.
_LEAST_BITS_PER_SECOND = 1e6


def fit_link(
    alone: Contender, wire: float, device: torch.device, sent: float | None = None
) -> tuple[float, float]:
    """Make an all-reduce of its gradients take `wire` times as long as a step of `alone`.

    All ranks call it, each in its namespace from `network.limited`. Returns the rate in bits
    per second, and the seconds of that step. `sent` is the bytes that one link then carries.
    """
    seconds = together.slowest(step_times([alone], device, rounds=3, steps=1))[alone.name].median
    world = dist.get_world_size()
    nbytes = sum(each.nbytes for each in alone.model.parameters() if each.requires_grad)
    sent = sent or 2 * (world - 1) / world * nbytes  # By each rank of a ring.
    rate = max(8 * sent / (wire * seconds) / _TCP_SHARE, _LEAST_BITS_PER_SECOND)
    with together.all_or_none():
        network.set_own_rate(rate)
    return rate, seconds
