"""A box: the elements of a tensor at some runs of indices in each dimension, in their order."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

Runs: TypeAlias = tuple[tuple[int, int], ...]
"""The start and the length of each."""
Box: TypeAlias = tuple[Runs, ...]


def runs_of(indices: torch.Tensor) -> Runs:
    offsets, lengths = (indices - torch.arange(len(indices), device="cpu")).unique_consecutive(
        return_counts=True
    )
    return tuple(zip((offsets + lengths.cumsum(0) - lengths).tolist(), lengths.tolist()))


def from_json(box: Sequence[Sequence[Sequence[int]]]) -> Box:
    return tuple(tuple((start, length) for start, length in runs) for runs in box)


def shape_of(box: Box) -> torch.Size:
    return torch.Size([sum(length for _, length in runs) for runs in box])


def take(whole: torch.Tensor, box: Box, out: torch.Tensor) -> None:
    """Copy the box into `out`, which has its shape."""
    for outer, inner in _blocks(box):
        out[inner] = whole[outer]


def put(whole: torch.Tensor, box: Box, values: torch.Tensor) -> None:
    for outer, inner in _blocks(box):
        whole[outer] = values[inner]


def _blocks(box: Box) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Where each block lies in the tensor, and where in the box."""

    def pairs(runs: Runs) -> Iterator[tuple[slice, slice]]:
        at = 0
        for start, length in runs:
            yield slice(start, start + length), slice(at, at := at + length)

    for block in itertools.product(*map(pairs, box)):
        yield tuple(outer for outer, _ in block), tuple(inner for _, inner in block)
