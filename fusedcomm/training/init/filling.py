"""Copies tensors from safetensors files into a parallelized model: of a shard, only its part."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import nn

from ...names import named_tensors
from ...runtime.program_order import ProgramOrderQueue
from ...runtime.slow_io import on_all
from ..params.param import Param
from .pretrained import Pretrained, Source


class _Read(NamedTuple):
    source: Source
    target: torch.Tensor
    start: int


def fill(
    queue: ProgramOrderQueue, params: list[Param], module: nn.Module, pretrained: Pretrained
) -> set[int]:
    """Returns the ids of the tensors filled. All ranks call it, with nothing deferred."""
    own = named_tensors(module)
    shards = {id(param.parameter): param.shard for param in params if param.is_freed}
    reads, place = [], queue.session.routes.sharded.shard
    pretrained.check_ties()
    for name in {id(own[name]): name for name in pretrained.sources}.values():
        source = pretrained.sources[name]
        if (shard := shards.get(id(own[name]))) is None:
            reads.append(_Read(source, own[name].detach(), -1))
        else:
            reads.append(_Read(source, shard.detach(), place * shard.numel()))
    for batch in _batches(reads):
        action: Callable[[], list[torch.Tensor]] = functools.partial(list, map(_values, batch))
        values = on_all(queue, f"reading {pretrained.path.name}", action)
        for read in reversed(batch):
            if read.start < 0:
                read.target.copy_(values.pop().view(read.target.shape))
            else:
                read.target[: len(values[-1])].copy_(values.pop())
    return {id(own[name]) for name in pretrained.sources}


def _batches(reads: list[_Read]) -> Iterator[list[_Read]]:
    """The ranks wait for each other after each, and none is larger than the largest tensor."""
    limit = max((read.target.nbytes for read in reads), default=0)
    batch: list[_Read] = []
    nbytes = 0
    for read in reads:
        if batch and nbytes + read.target.nbytes > limit:
            yield batch
            batch, nbytes = [], 0
        batch.append(read)
        nbytes += read.target.nbytes
    yield batch


def _values(read: _Read) -> torch.Tensor:
    """A copy, so that it is this thread that waits for the disk."""
    start = max(read.start, 0)
    return read.source.read(start, start + read.target.numel()).clone()
