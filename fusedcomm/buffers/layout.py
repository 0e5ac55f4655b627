"""Where each element of a set of tensors lies in a flat buffer. Everything counts elements."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import torch

from ..errors import InputError
from ..kernels.table import PADDING, Segment

Span = tuple[int, int, int]
"""A tensor's index, and the start and stop of a range of its elements in row-major order."""

Order = tuple[int, ...]
"""A permutation of a tensor's dimensions, outermost first, as `Tensor.permute` takes."""


class Layout(NamedTuple):
    """Segments in the order of their offsets. They tile the buffer; none is empty."""

    segments: tuple[Segment, ...]
    numel: int

    def window(self, start: int, stop: int) -> "Layout":
        """The layout of `flat[start:stop]`."""
        first = max(bisect_right(self.segments, start, key=lambda segment: segment.offset) - 1, 0)
        segments = []
        for index, begin, length, offset in self.segments[first:]:
            if offset >= stop:
                break
            low, high = max(offset, start), min(offset + length, stop)
            if low < high:
                segments.append(Segment(index, begin + low - offset, high - low, low - start))
        return Layout(tuple(segments), stop - start)

    def without(self, tensor: int) -> "Layout":
        """With padding in place of that one."""
        blanked = (s._replace(tensor=PADDING) if s.tensor == tensor else s for s in self.segments)
        return Layout(tuple(blanked), self.numel)

    def renumbered(self) -> tuple[list[int], "Layout"]:
        """The tensors that it has, and itself over a list of just those."""
        indices = list(dict.fromkeys(s.tensor for s in self.segments if s.tensor != PADDING))
        own = {index: position for position, index in enumerate(indices)}
        segments = tuple(s._replace(tensor=own.get(s.tensor, PADDING)) for s in self.segments)
        return indices, Layout(segments, self.numel)


def storage_order(tensor: torch.Tensor) -> Order | None:
    """The order that makes `tensor` contiguous; None if it is already, or has gaps or overlaps.

    Dimensions of size one stay in place, so tensors that are stored alike give equal orders.
    """
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    shape = tensor.shape
    moved = iter(sorted((d for d, n in enumerate(shape) if n > 1), key=tensor.stride, reverse=True))
    order = tuple(next(moved) if size > 1 else dim for dim, size in enumerate(shape))
    return order if tensor.permute(order).is_contiguous() else None


def shaped(flat: torch.Tensor, shape: torch.Size, order: Order | None) -> torch.Tensor:
    """A view with `shape` of flat elements that are counted in `order`."""
    if order is None:
        return flat.view(shape)
    stored = flat.view([shape[dim] for dim in order])
    return stored.permute([*map(order.index, range(len(order)))])


def whole(numels: Iterable[int]) -> list[Span]:
    return [(index, 0, numel) for index, numel in enumerate(numels)]


def in_order(spans: Iterable[Span], align: int = 1) -> Layout:
    """One span after the other, each starting at a multiple of `align`."""
    segments = []
    offset = 0
    for index, start, stop in spans:
        if start == stop:
            continue
        if gap := -offset % align:
            segments.append(Segment(PADDING, 0, gap, offset))
            offset += gap
        segments.append(Segment(index, start, stop - start, offset))
        offset += stop - start
    return Layout(tuple(segments), offset)


def shard_numel(numel: int, world: int) -> int:
    return -(-numel // world)


def rank_major(
    shard: Layout, numels: Sequence[int], world: int, ranks: Sequence[int] | None = None
) -> Layout:
    """`shard` once for every rank, as a reduce-scatter reads and an all-gather writes.

    Each tensor is cut into `world` shards of `shard_numel` elements, and the segments of `shard`
    count within those. What lies past a tensor's end is padding.
    `ranks` gives the rows another order.
    """
    segments = []
    for place, rank in enumerate(ranks or range(world)):
        for index, start, length, offset in shard.segments:
            offset += place * shard.numel
            present = 0
            if index != PADDING:
                start += rank * shard_numel(numels[index], world)
                present = max(min(length, numels[index] - start), 0)
            if present:
                segments.append(Segment(index, start, present, offset))
            if present < length:
                segments.append(Segment(PADDING, 0, length - present, offset + present))
    return Layout(tuple(segments), world * shard.numel)


def alignment(*dtypes_bytes: int) -> int:
    """The fewest elements that fill 16 bytes, the kernel's widest access, in each width given."""
    return max(16 // min(dtypes_bytes), 1)


def even_bounds(numel: int, most: int, align: int = 1) -> list[int]:
    """Bounds of the fewest parts of at most `most` elements, as equal as `align` allows."""
    align = align if most >= align else 1
    units = -(-numel // align)
    parts = max(-(-units // (most // align)), 1)
    return [min(units * part // parts * align, numel) for part in range(parts + 1)]


def weighted_bounds(numel: int, weights: Iterable[float]) -> list[int]:
    """Bounds of one part per weight, each within one element of its share."""
    try:
        values = [float(weight) for weight in weights]
    except (TypeError, ValueError):
        raise InputError(f"weights: expected a list of numbers, got {weights!r}") from None
    if not all(math.isfinite(value) and value >= 0 for value in values) or not any(values):
        raise InputError(
            f"weights: expected finite numbers, none negative and not all zero, got {values}"
        )
    sums = list(accumulate(map(Fraction, values)))
    return [0, *(round(numel * part / sums[-1]) for part in sums)]
