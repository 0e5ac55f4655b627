"""Keeps what NCCL is handed on the boundaries of a GPU's cache lines, of 128 bytes.

From an address that is off 16 bytes, NCCL moves a whole buffer an element at a time. Memory from
torch's GPU allocator starts on a line, so only our own cuts and rows can stray.
"""

import torch

from ..buffers import layout
from ..buffers.layout import Layout
from ..kernels.table import PADDING, Segment
from . import streams

LINE_BYTES = 128


def even_bounds(numel: int, most: int, itemsize: int, device_type: str) -> list[int]:
    """Bounds of parts of at most `most` elements: on a GPU, on lines if a part can hold one."""
    line = LINE_BYTES // itemsize
    align = line if device_type != "cpu" and most >= line else layout.alignment(itemsize)
    return layout.even_bounds(numel, most, align)


def cut_askew(part: Layout, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `part` begins off a line of its first tensor, and had better travel in a copy."""
    askew = part.segments[0].start * dtype.itemsize % LINE_BYTES
    return bool(askew) and streams.runtime(device) is not None


def filled(row: Layout, dtype: torch.dtype, parts: int = 1) -> Layout:
    """`row` with zeros at its end, so that it is that many equal parts of whole lines."""
    gap = -row.numel % (parts * LINE_BYTES // dtype.itemsize)
    if not gap:
        return row
    return Layout((*row.segments, Segment(PADDING, 0, gap, row.numel)), row.numel + gap)


def line_numel(dtype: torch.dtype, device: torch.device) -> int:
    """The elements to which ranges are aligned: a line on a GPU, and one on the host.

    On the host, a gap would cost a call of its own.
    """
    return 1 if streams.runtime(device) is None else LINE_BYTES // dtype.itemsize
