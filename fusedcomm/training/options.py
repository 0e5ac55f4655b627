"""The arguments of fc.parallelize, once they have been checked."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..planning.plan import Plan


class Options(NamedTuple):
    shard: str
    overlap_forward: bool
    wire_dtype: torch.dtype | None
    plan: Plan | None
    memory_limit_bytes: int | None
    broadcast_buffers: bool
    init: Callable[[nn.Module], object] | None
