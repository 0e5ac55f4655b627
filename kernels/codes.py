"""The format of the int8 and int4 wires, and the table that tells each program what to code.

Note [Images]
A buffer of codes has a row for each rank. Its *image* is the same rows in fp32: in each, `blocks`
blocks of BLOCK values, and then `exact` values. Segments place tensors in the image. None crosses
from one of these parts into the next, and among the blocks each begins a block of its own.

A row of codes has the codes of its blocks, the exact values in fp32, the *steps*, and zeros up to a
multiple of LINE bytes. A value is its code times the step of its *group*, and zero has a code.

    int8: A group is a block. Its step is an fp32, and codes run from -127 to 127.
    int4: A group has GROUP values, and its step is a bf16. Codes run from -8 to 7, and are stored
          plus 8, the first of each pair in the low half of a byte. The step has the sign that gives
          the group's largest value the code -8, so that none of the 16 is wasted. It is rounded
          towards zero, so that nothing decodes to more than that value, which fp16 might not hold.

Note [Not finite]
A group with a NaN or an infinity gets an infinite step. The code is the sign of an infinity, and
zero for all else. So infinities come back as they were, and the rest of that group as NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from .table import PADDING, Geometry, Segment, collapse

BLOCK = 256
LINE = 128
LARGEST_CODE = 127.0  # Of int8.
GROUP, ZERO = 32, 8  # Of int4: the values to a step, and what is stored for the code 0.
# A group's largest value counts as this at least, so that no step is zero or denormal.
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
    bits: int = 8

    @property
    def group(self) -> int:
        """The values that share a step."""
        return BLOCK if self.bits == 8 else GROUP

    @property
    def step_dtype(self) -> torch.dtype:
        return torch.float32 if self.bits == 8 else torch.bfloat16

    @property
    def step_bytes(self) -> int:
        """Of one block."""
        return BLOCK // self.group * self.step_dtype.itemsize

    @property
    def coded(self) -> int:
        return self.blocks * BLOCK

    @property
    def numel(self) -> int:
        """In the image."""
        return self.coded + self.exact

    @property
    def exact_at(self) -> int:
        return self.coded * self.bits // 8

    @property
    def steps_at(self) -> int:
        return self.exact_at + 4 * self.exact

    @property
    def zeros_at(self) -> int:
        return self.steps_at + self.step_bytes * self.blocks

    @property
    def nbytes(self) -> int:
        return -(-self.zeros_at // LINE) * LINE

    def parts(self, row: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Views of a row of bytes: the codes and the steps by block, and the exact values."""
        codes = row[: self.exact_at].view(torch.int8).view(self.blocks, BLOCK * self.bits // 8)
        steps = row[self.steps_at : self.zeros_at].view(self.step_dtype)
        return codes, steps.view(self.blocks, BLOCK // self.group), self.exact_values(row)

    def exact_values(self, row: torch.Tensor) -> torch.Tensor:
        return row[self.exact_at : self.steps_at].view(torch.float32)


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
            place = base + row.exact_at + 4 * (within - row.coded)
            areas.append((slot, position, start, length, place, NO_STEPS))
            continue
        block = -(-within // BLOCK)  # The segment before padding fills its own last block.
        steps = base + row.steps_at + row.step_bytes * block
        length -= block * BLOCK - within
        place = base + block * BLOCK * row.bits // 8
        areas.append((slot, position, start, max(length, 0), place, steps))
    used = row.zeros_at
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
        places + np.where(exact, 4 * skipped, skipped * row.bits // 8),
        np.where(exact, NO_STEPS, all_steps + skipped // BLOCK * row.step_bytes),
    ]
    return np.concatenate([np.array(entries).T.ravel(), strides]), programs
