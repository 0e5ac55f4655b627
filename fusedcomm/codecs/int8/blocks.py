"""Where the elements of tensors lie on the int8 wire. See Note [Images]."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ...buffers import layout
from ...buffers.layout import Layout, Span
from ...kernels.codes import BLOCK, LINE, Row
from ...kernels.table import PADDING, Segment

_FEWEST_CODED = 4 * BLOCK
# Biases and norms' weights are sensitive, and few. A longer 1-D tensor is some flat buffer.
_LONGEST_EXACT = 1 << 16
VECTOR, _LINE_FLOATS = 4, LINE // 4


class QuantizedLayout(NamedTuple):
    layout: Layout
    row: Row
    rows: int

    def one(self, number: int) -> Layout:
        return self.layout.window(number * self.row.numel, (number + 1) * self.row.numel)

    def empty(self, device: torch.device) -> torch.Tensor:
        """A buffer for its codes."""
        return torch.empty(self.rows, self.row.nbytes, dtype=torch.uint8, device=device)


def is_exact(shape: Sequence[int], shards: int = 1) -> bool:
    """Whether a tensor travels in fp32. So does one whose shards would not half fill a block."""
    numel = torch.Size(shape).numel()
    if numel < max(_FEWEST_CODED, shards * BLOCK // 2):
        return True
    return len(shape) < 2 and numel <= _LONGEST_EXACT


def dealt(
    spans: Sequence[Span], exact: Sequence[bool], rows: int, trailer: int = 0
) -> QuantizedLayout:
    """Each row gets an equal part of the blocks, and of the exact values.

    That is the image of an all-reduce. Of spans within shards, `layout.rank_major` makes the rest.
    With a `trailer`, one more tensor has that many values for the end of each row.
    """
    coded, plain = _apart(spans, exact)
    blocks, share = -(-coded.numel // (rows * BLOCK)), -(-plain.numel // (rows * VECTOR)) * VECTOR
    row = Row(blocks, -(-(share + trailer) // _LINE_FLOATS) * _LINE_FLOATS)
    segments: list[Segment] = []
    for number in range(rows):
        own = coded.window(number * row.coded, (number + 1) * row.coded).segments
        rest = [*plain.window(number * share, (number + 1) * share).segments]
        rest += [Segment(len(exact), number * trailer, trailer, share)] if trailer else []
        segments += _filled(own, number * row.numel, row.coded)
        segments += _filled(rest, number * row.numel + row.coded, row.exact)
    return QuantizedLayout(Layout(tuple(segments), rows * row.numel), row, rows)


def _apart(spans: Sequence[Span], exact: Sequence[bool]) -> tuple[Layout, Layout]:
    coded = layout.in_order([span for span in spans if not exact[span[0]]], BLOCK)
    return coded, layout.in_order([span for span in spans if exact[span[0]]], VECTOR)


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
