"""A region of a tensor: for each dimension, the runs of indices that it has, in their order."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

Runs: TypeAlias = tuple[tuple[int, int], ...]
"""The start and the length of each."""
Region: TypeAlias = tuple[Runs, ...]


def runs_of(indices: torch.Tensor) -> Runs:
    offsets, lengths = (indices - torch.arange(len(indices), device="cpu")).unique_consecutive(
        return_counts=True
    )
    return tuple(zip((offsets + lengths.cumsum(0) - lengths).tolist(), lengths.tolist()))


def from_json(region: Sequence[Sequence[Sequence[int]]]) -> Region:
    return tuple(tuple((start, length) for start, length in runs) for runs in region)


def shape_of(region: Region) -> torch.Size:
    return torch.Size([sum(length for _, length in runs) for runs in region])


def take(whole: torch.Tensor, region: Region, out: torch.Tensor) -> None:
    """Copy the region into `out`, which has its shape."""
    for outer, inner in _blocks(region):
        out[inner] = whole[outer]


def put(whole: torch.Tensor, region: Region, values: torch.Tensor) -> None:
    for outer, inner in _blocks(region):
        whole[outer] = values[inner]


def _blocks(region: Region) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Where each block lies in the tensor, and where in the region."""

    def pairs(runs: Runs) -> Iterator[tuple[slice, slice]]:
        at = 0
        for start, length in runs:
            yield slice(start, start + length), slice(at, at := at + length)

    for block in itertools.product(*map(pairs, region)):
        yield tuple(outer for outer, _ in block), tuple(inner for _, inner in block)
