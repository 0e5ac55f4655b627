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
from ..params.parts import Split
from ..params.twins import behind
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
    by_id, reads = {id(param.parameter): param for param in params}, []
    pretrained.check_ties()
    for name in {id(own[name]): name for name in pretrained.sources}.values():
        source, tensor = pretrained.sources[name], behind(own[name])
        if (param := by_id.get(id(tensor))) is not None and param.split is not None:
            source = source._replace(load=functools.partial(_part, param.split, source))
        if param is None or not param.is_freed:
            reads.append(_Read(source, tensor.detach(), -1))
        else:
            place = queue.session.routes.restricted(param.replicas).sharded.shard
            reads.append(_Read(source, param.stepped.detach(), place * param.stepped.numel()))
    for batch in _batches(reads):
        action: Callable[[], list[torch.Tensor]] = functools.partial(list, map(_values, batch))
        values = on_all(queue, f"reading {pretrained.path.name}", action)
        for read in reversed(batch):
            if read.start < 0:
                read.target.copy_(values.pop().view(read.target.shape))
            else:
                read.target[: len(values[-1])].copy_(values.pop())
    return {id(own[name]) for name in pretrained.sources}


def _part(split: Split, source: Source) -> torch.Tensor:
    return split.cut(source.load())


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
