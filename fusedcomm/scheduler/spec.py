"""What a submission is, apart from its memory: the part that must be the same on every rank."""

import functools
import json
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch

from ..codecs import registry
from ..collectives.blocking import describe_tensor
from ..transport.collective import Kind

_SPECS_KEPT = 4096


class Run(NamedTuple):
    """A submission's tensors of one dtype, end to end. Partitions are ranges of a run.

    For reduce-scatter and all-gather it counts the elements of one rank's shard.
    """

    dtype: torch.dtype
    indices: list[int]
    bounds: list[int]

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The range as (tensor, start, stop) within tensors."""
        position = bisect_right(self.bounds, start) - 1
        while start < stop:
            low, end = self.bounds[position], min(self.bounds[position + 1], stop)
            yield self.indices[position], start - low, end - low
            start = end
            position += 1


class Spec:
    """Get one from `spec_of` or `parse_spec`. Ranks compare `text`."""

    def __init__(
        self,
        kind: Kind,
        op: str,
        root: int,
        device_type: str,
        tensors: tuple[tuple[torch.dtype, torch.Size], ...],
        weights: tuple[float, ...] | None,
        immediate: bool,
        codec: str = "exact",
    ) -> None:
        self.kind: Kind = kind
        self.op = op
        self.root = root
        self.device_type = device_type
        self.tensors = tensors
        self.weights = weights
        self.immediate = immediate
        self.codec = registry.named(codec)
        self.sharded = kind in ("reduce_scatter", "all_gather")
        described = [(str(dtype).removeprefix("torch."), shape) for dtype, shape in tensors]
        self.text = json.dumps([kind, op, root, device_type, described, weights, immediate, codec])
        by_dtype: dict[torch.dtype, list[int]] = {}
        for index, (dtype, shape) in enumerate(tensors):
            if shape.numel():
                by_dtype.setdefault(dtype, []).append(index)
        self.runs = [
            Run(dtype, indices, [0, *accumulate(tensors[i][1].numel() for i in indices)])
            for dtype, indices in by_dtype.items()
        ]
        self.numel = sum(run.bounds[-1] for run in self.runs)

    def describe(self, ranks: list[int]) -> list[tuple[str, str]]:
        noun = "the shard of tensor" if self.sharded else "tensor"
        return [
            ("the collective", self.kind),
            ("op", self.op),
            ("src", str(ranks[self.root])),
            ("weights", str(self.weights)),
            ("immediate", str(self.immediate)),
            ("wire_dtype", str(self.codec.wire_dtype)),
            *(
                (f"{noun} {index}", describe_tensor(shape, dtype, self.device_type))
                for index, (dtype, shape) in enumerate(self.tensors)
            ),
        ]


spec_of = functools.lru_cache(maxsize=_SPECS_KEPT)(Spec)


@functools.lru_cache(maxsize=_SPECS_KEPT)
def parse_spec(text: str) -> Spec:
    kind, op, root, device_type, described, weights, *flags = json.loads(text)
    tensors = tuple((getattr(torch, dtype), torch.Size(shape)) for dtype, shape in described)
    return spec_of(kind, op, root, device_type, tensors, weights and tuple(weights), *flags)


def is_unnamed(name: str) -> bool:
    """Whether it has the form of the names that the scheduler gives: #0, #1 and so on."""
    return name[:1] == "#" and name[1:].isdigit()
