"""Where the elements of tensors lie in rows of blocks and exact values. See Note [Images]."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch

from ..buffers import layout
from ..buffers.layout import Layout, Span
from ..kernels.codes import LINE
from ..kernels.table import PADDING, Segment

VECTOR, _LINE_FLOATS = 4, LINE // 4


class RowFormat(Protocol):
    """How a codec stores one row of an image, in `nbytes` bytes."""

    @property
    def coded(self) -> int:
        """The values in its blocks. The exact ones follow them in the image."""

    @property
    def numel(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def exact_values(self, row: torch.Tensor) -> torch.Tensor:
        """A view in fp32 of the exact values in a row of bytes."""


RowT = TypeVar("RowT", bound=RowFormat)


class QuantizedLayout(NamedTuple, Generic[RowT]):
    """The layout of an image, which has `rows` equal rows."""

    layout: Layout
    row: RowT
    rows: int

    def one(self, number: int) -> Layout:
        """The layout of one row."""
        return self.layout.window(number * self.row.numel, (number + 1) * self.row.numel)

    def empty(self, device: torch.device) -> torch.Tensor:
        """A buffer for its codes."""
        return torch.empty(self.rows, self.row.nbytes, dtype=torch.uint8, device=device)


def dealt(
    spans: Sequence[Span],
    exact: Sequence[bool],
    rows: int,
    trailer: int,
    block: int,
    row_of: Callable[[int, int], RowT],
) -> QuantizedLayout[RowT]:
    """Give each row an equal part of the blocks, and of the exact values.

    That is the image of an all-reduce. Of spans within shards, `layout.rank_major` makes the rest.
    With a `trailer`, one more tensor has that many values for the end of each row.
    """
    coded = layout.in_order([span for span in spans if not exact[span[0]]], block)
    plain = layout.in_order([span for span in spans if exact[span[0]]], VECTOR)
    blocks, share = -(-coded.numel // (rows * block)), -(-plain.numel // (rows * VECTOR)) * VECTOR
    row = row_of(blocks, -(-(share + trailer) // _LINE_FLOATS) * _LINE_FLOATS)
    segments: list[Segment] = []
    for number in range(rows):
        own = coded.window(number * row.coded, (number + 1) * row.coded).segments
        rest = [*plain.window(number * share, (number + 1) * share).segments]
        rest += [Segment(len(exact), number * trailer, trailer, share)] if trailer else []
        segments += _filled(own, number * row.numel, row.coded)
        segments += _filled(rest, number * row.numel + row.coded, row.numel - row.coded)
    return QuantizedLayout(Layout(tuple(segments), rows * row.numel), row, rows)


def _filled(segments: Iterable[Segment], base: int, numel: int) -> list[Segment]:
    """Moved to `base`, with padding in every gap."""
    filled, end = [], 0
    for segment in (*segments, Segment(PADDING, 0, 0, numel)):
        if segment.offset > end:
            filled.append(Segment(PADDING, 0, segment.offset - end, base + end))
        if segment.length:
            filled.append(segment._replace(offset=base + segment.offset))
        end = segment.offset + segment.length
    return filled
