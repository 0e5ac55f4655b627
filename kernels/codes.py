"""The int8 wire's format, and the table that tells each program of its kernels what to code.

Note [Images]
A buffer of codes has a row for each rank. Its *image* is the same rows in fp32: in each, `blocks`
blocks of BLOCK values, and then `exact` values. Segments place tensors in the image. None crosses
from one of these parts into the next, and among the blocks each begins a block of its own.

A row of codes has a byte for each value of its blocks, the exact values in fp32, a *step* in fp32
for each block, and zeros up to a multiple of LINE bytes. A value is its code times its step.

Note [Not finite]
A block with a NaN or an infinity gets an infinite step. The code is the sign of an infinity, and
zero for all else. So infinities come back as they were, and the rest of that block as NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from .table import PADDING, Geometry, Segment, collapse

BLOCK = 256
LINE = 128
LARGEST_CODE = 127.0
# A block's largest value counts as this at least, so that no step is zero or denormal.
FLOOR = 2.0**-100
CEILING = 2.0**128 - 2.0**108  # And if finite, as this at most, or it could decode to infinity.
DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # In the order of `table.WORDS`.
TILE = 16  # Blocks to a program.
ENTRY = 6
NO_STEPS = -1


class Row(NamedTuple):
    """See Note [Images]. `exact` fills whole lines."""

    blocks: int
    exact: int

    @property
    def coded(self) -> int:
        return self.blocks * BLOCK

    @property
    def numel(self) -> int:
        """In the image."""
        return self.coded + self.exact

    @property
    def steps_at(self) -> int:
        return self.coded + 4 * self.exact

    @property
    def nbytes(self) -> int:
        return self.steps_at + -(-4 * self.blocks // LINE) * LINE

    def parts(self, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Views of a row of bytes: the codes and the steps by block, and the exact values."""
        floats = row[self.coded :].view(torch.float32)
        codes = row[: self.coded].view(torch.int8).view(self.blocks, BLOCK)
        return codes, floats[self.exact : self.exact + self.blocks, None], floats[: self.exact]

    def exact_values(self, row: torch.Tensor) -> torch.Tensor:
        return row[self.coded : self.steps_at].view(torch.float32)


def build_table(
    segments: Sequence[Segment], tensors: Sequence[Geometry], row: Row, rows: int
) -> tuple[npt.NDArray[np.int64], int]:
    """The table, and its number of programs. Each program has an entry of six values:

    the tensor's slot; the position of its strides in the table, negative if it is dense; its first
    element; how many; the byte of the first code or exact value; that of the first step, or
    NO_STEPS. Padding has the slot after the last tensor's.
    """
    strides, positions = [0, 1, 1, 1], []  # As `move.strided_offsets` reads them.
    for tensor in tensors:
        dims = collapse(tensor)
        positions.append(len(strides) if dims else 0)
        strides += [0, len(dims) // 2, *dims] if dims else []
    areas = []
    for index, start, length, offset in segments:
        number, within = divmod(offset, row.numel)
        slot, position = (len(tensors), 0) if index == PADDING else (index, positions[index])
        base = number * row.nbytes
        if within >= row.coded:
            place = base + row.coded + 4 * (within - row.coded)
            areas.append((slot, position, start, length, place, NO_STEPS))
            continue
        block = -(-within // BLOCK)  # The segment before padding fills its own last block.
        steps = base + row.steps_at + 4 * block
        length -= block * BLOCK - within
        areas.append((slot, position, start, max(length, 0), base + block * BLOCK, steps))
    used = row.steps_at + 4 * row.blocks
    for number in range(rows):
        spare = (row.nbytes - used) // 4
        areas.append((len(tensors), 0, 0, spare, number * row.nbytes + used, NO_STEPS))

    fields = np.array(areas, dtype=np.int64).reshape(-1, ENTRY).T
    counts = -(-fields[3] // (TILE * BLOCK))
    programs = int(counts.sum())
    skipped = (np.arange(programs) - (counts.cumsum() - counts).repeat(counts)) * (TILE * BLOCK)
    slots, found, starts, lengths, places, all_steps = fields.repeat(counts, 1)
    exact = all_steps == NO_STEPS
    entries = [
        slots,
        np.where(found, found + ENTRY * programs, -ENTRY * programs),
        starts + skipped,
        np.minimum(lengths - skipped, TILE * BLOCK),
        places + np.where(exact, 4 * skipped, skipped),
        np.where(exact, NO_STEPS, all_steps + skipped // BLOCK * 4),
    ]
    return np.concatenate([np.array(entries).T.ravel(), strides]), programs
