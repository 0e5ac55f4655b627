"""Shards that pass from one call of fc.parallelize to the next.

Note [Handover]
A framework may bring other optimizers for a model that does not fit on one rank. The model is then
released and parallelized anew, but its sharded weights are not gathered in between: each parameter
stays without memory, and carries its shard and that shard's gradient.
"""

from typing import NamedTuple

import torch

_KEY = "_fusedcomm_handover"


class Handover(NamedTuple):
    shard: torch.Tensor
    gradient: torch.Tensor | None
    strides: tuple[int, ...]


def leave(parameter: torch.Tensor, handover: Handover) -> None:
    vars(parameter)[_KEY] = handover


def peek(parameter: torch.Tensor) -> Handover | None:
    return vars(parameter).get(_KEY)


def take(parameter: torch.Tensor) -> Handover | None:
    found: Handover | None = vars(parameter).pop(_KEY, None)
    return found


def has_memory(parameter: torch.Tensor) -> bool:
    """Whether it is neither on the meta device nor being handed over."""
    return not parameter.is_meta and _KEY not in vars(parameter)
