"""Reduces only those rows of embedding tables that some rank has a gradient for.

The rows are copied into one compact buffer, which travels by whichever codec the tables have. The
ranks must have agreed on them: see Note [Rows].
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .. import _torch
from ..buffers.checks import Checked
from ..transport.routes import Route
from .base import Codec, Payload, Ranges, Reducer, Tensors
from .feedback import Feedback

Tensor = torch.Tensor
_ALIGNMENT = 256  # Each table starts on a block of any codec.
# A pipeline is made for one size. So sizes are rounded up to this many steps for each doubling.
_SIZES_PER_DOUBLING, _PIPELINES_KEPT = 8, 4
_WORTHWHILE = 0.8  # Of the dense bytes. Beyond it, the copies cost more than they save.


class Rows(NamedTuple):
    """The same on every rank."""

    mask: Tensor
    """For each row of a table, whether it travels."""
    number: int


class RowReducer(Reducer):
    """Reduces whole tables by their rows if `select` has given some, and densely otherwise."""

    def __init__(self, codec: Codec, ranges: Ranges, route: Route, everyone: Route) -> None:
        """`route` is that of the dense reduction. Rows are all-reduced on `everyone`."""
        self._ranges, self._route, self._everyone = ranges, route, everyone
        self._dense = codec.reducer(ranges, route)
        self.trailer_rows, self.nbytes = self._dense.trailer_rows, self._dense.nbytes
        compact = functools.partial(_compact_reducer, codec, ranges, everyone)
        self._reducer_for = functools.lru_cache(_PIPELINES_KEPT)(compact)
        self._rows: Sequence[Rows] | None = None
        self._sent: _Sent | None = None

    def select(self, rows: Sequence[Rows] | None) -> None:
        """For the next `start` alone. Every source must be zero outside its rows."""
        self._rows = rows

    def start(
        self,
        sources: Tensors,
        shards: Tensors | None = None,
        *,
        widened: bool = False,
        checked: Checked | None = None,
        first_half: bool = False,
        feedback: Feedback | None = None,
    ) -> Payload:
        ranges, rows, self._rows, self._sent = self._ranges, self._rows, None, None
        sizes = [_aligned(own.number * shape[1]) for own, shape in zip(rows or (), ranges.shapes)]
        capacity = _rounded(sum(sizes))
        dense = sum(shape.numel() for shape in ranges.shapes) / (1 + (ranges.shards is not None))
        if rows is None or capacity > _WORTHWHILE * dense:
            self.nbytes = self._dense.nbytes
            return self._dense.start(sources, widened=widened, checked=checked)
        reducer = self._reducer_for(capacity)
        compact = torch.zeros(capacity, dtype=ranges.dtype, device=ranges.device)
        indices = [torch.nonzero_static(own.mask, size=own.number).view(-1) for own in rows]
        for source, own, part in zip(sources, indices, _parts(compact, indices, ranges)):
            if source is not None:
                torch.index_select(source, 0, own, out=part)
        trailer = sources[-1]
        assert trailer is not None
        compact = compact.view(-1, _ALIGNMENT)
        payload = reducer.start([compact, trailer[: reducer.trailer_rows]])
        self.nbytes = reducer.nbytes
        marks = [each if each is None else _torch.Unchanged(each) for each in sources[:-1]]
        self._sent = _Sent(reducer, payload, compact, indices, marks, ranges)
        return payload._replace(unpack=self._unpack)

    def own_pieces(self) -> list[tuple[int, Tensor, float]]:
        if self._sent is None:
            return self._dense.own_pieces()
        place, world = self._everyone.place, self._everyone.world
        parts = enumerate(self._sent.values)
        return [(index, part.view(-1).tensor_split(world)[place], 1.0) for index, part in parts]

    def second_half(self) -> Payload:
        raise NotImplementedError("rows travel in one piece")

    def add_rows_to(self, table: Tensor) -> bool:
        """Add the result for the one table to this. Returns False if it has travelled densely."""
        if self._sent is not None:
            table.index_add_(0, self._sent.indices[0], self._sent.values[0])
        return self._sent is not None

    def _unpack(self, targets: Tensors, _: Checked | None) -> None:
        sent, scatters = self._sent, self._ranges.shards is not None
        assert sent is not None
        for target, own, values, mark in zip(targets, sent.indices, sent.values, sent.marks):
            if target is not None and scatters:
                _cut(target, self._route.shard * len(target), own, values)
            elif target is not None:
                if mark is None or not mark.holds_for(target):  # Else it is zero in other rows.
                    target.zero_()
                target.index_copy_(0, own, values)


class _Sent:
    """One launch by rows."""

    def __init__(
        self,
        reducer: Reducer,
        payload: Payload,
        compact: Tensor,
        indices: list[Tensor],
        marks: "list[_torch.Unchanged | None]",
        ranges: Ranges,
    ) -> None:
        self.indices, self.marks = indices, marks
        self._reducer, self._unpack = reducer, payload.unpack
        self._compact, self._ranges = compact, ranges

    @functools.cached_property
    def values(self) -> list[Tensor]:
        """The results for each table's rows, once they have arrived."""
        if (result := self._reducer.views().get(0)) is None:
            self._unpack([result := self._compact], None)
        return _parts(result.view(-1), self.indices, self._ranges)


def _compact_reducer(codec: Codec, ranges: Ranges, route: Route, numel: int) -> Reducer:
    shape = torch.Size([numel // _ALIGNMENT, _ALIGNMENT])
    compact = Ranges(
        (shape,), ((0, 0, numel),), ranges.dtype, ranges.device, ranges.op,
        trailer=ranges.trailer, persistent=True,
    )  # fmt: skip
    return codec.reducer(compact, route)


def _parts(compact: Tensor, indices: list[Tensor], ranges: Ranges) -> list[Tensor]:
    parts, start = [], 0
    for own, (_, width) in zip(indices, ranges.shapes):
        parts.append(compact[start : start + len(own) * width].view(len(own), width))
        start += _aligned(len(own) * width)
    return parts


def _cut(shard: Tensor, start: int, indices: Tensor, values: Tensor) -> None:
    """Fill the shard of a table that has these rows, and begins at that element of it."""
    width = values.shape[1]
    first, count = start // width, len(shard) // width + 2
    # Rows of other shards land in a spare one at either end, so no size depends on the values.
    near = values.new_zeros(count + 2, width)
    near.index_copy_(0, (indices - (first - 1)).clamp_(0, count + 1), values)
    shard.copy_(near.view(-1)[width + start % width :][: len(shard)])


def _aligned(numel: int) -> int:
    return -(-numel // _ALIGNMENT) * _ALIGNMENT


def _rounded(numel: int) -> int:
    steps = math.ceil(math.log2(max(numel, _ALIGNMENT)) * _SIZES_PER_DOUBLING)
    return max(_aligned(math.ceil(2 ** (steps / _SIZES_PER_DOUBLING))), numel)
