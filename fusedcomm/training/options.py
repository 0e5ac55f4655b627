"""The arguments of fc.parallelize once checked, and the warnings that they govern."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..planning.plan import Plan
from .init.pretrained import Pretrained


class Options(NamedTuple):
    shard: str  # A placement that all share, "mixed" or "auto".
    overlap_forward: bool
    wire_dtype: torch.dtype | None
    plan: Plan | None
    memory_limit_bytes: int | None
    budget_bytes: int | None
    broadcast_buffers: bool  # At set-up.
    forward_sync_buffers: bool
    init: Callable[[nn.Module], object] | Pretrained | None
    drift: str
    param_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True
    error_feedback: bool = False
    ranks_per_node: int | None = None
    shard_ranks: int | None = None


class Notices:
    """Gives each warning once."""

    def __init__(self, overlap_forward: bool) -> None:
        self.said: set[str] = set()
        self.overlap_forward = overlap_forward

    def say(self, message: str) -> None:
        if message not in self.said:
            self.said.add(message)
            warnings.warn(f"fusedcomm: {message}", stacklevel=2)

    def lose_overlap(self, reason: str) -> None:
        if self.overlap_forward:
            self.say(f"overlap_forward is given up, since {reason}")
