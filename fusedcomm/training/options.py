"""The arguments of fc.parallelize, once they are checked."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from .autotune.profiling import Goal
from .comm.wires import Wires
from .facades.twins import Twins
from .init.pretrained import Pretrained
from .mesh import Mesh
from .schedule.model_buffers import BufferPolicy


class Options(NamedTuple):
    goal: Goal
    wires: Wires
    buffers: BufferPolicy
    mesh: Mesh
    twins: Twins
    init: Callable[[nn.Module], object] | Pretrained | None
    drift: str
    param_dtype: torch.dtype | None
    cast_forward_inputs: bool
    error_feedback: bool
    ranks_per_node: int | None
    shard_ranks: int | None
    undoable: bool
