"""Moves many tiny CPU tensors by address, as the kernel does on a GPU.

torch spends longer on dispatching the copy of a tiny tensor than on its bytes. Here segments of one
size are rows of one array, which numpy gathers and scatters in a single call each.
"""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from ..kernels.table import Segment, address_array

# Each row is copied twice, and each size costs a few calls. Outside these, torch is as quick.
_MOST_BYTES = 4096
_FEWEST_ROWS = 64
_PART_COST = 8  # torch must first cut a view for a part of a tensor.


class Rows:
    """Takes the segments that pay, of those given: of contiguous tensors that need no cast."""

    def __init__(self, segments: Sequence[Segment], numels: Sequence[int], itemsize: int) -> None:
        by_size: dict[int, list[Segment]] = defaultdict(list)
        for segment in segments:
            by_size[segment.length * itemsize].append(segment)
        self.taken: set[int] = set()  # By offset.
        self._groups = []
        for nbytes, group in by_size.items():
            rows = sum(1 if each.length == numels[each.tensor] else _PART_COST for each in group)
            if nbytes <= _MOST_BYTES and rows >= _FEWEST_ROWS:
                indices, starts, _, offsets = np.array(group, dtype=np.int64).T
                self._groups.append((nbytes, indices, starts * itemsize, offsets * itemsize))
                self.taken.update(offsets.tolist())

    def move(self, addresses: list[int], flat: int, *, pack: bool) -> None:
        """The caller vouches for the memory at every address."""
        array = address_array(addresses)
        for nbytes, indices, starts, offsets in self._groups:
            in_tensors, in_flat = array[indices] + starts, offsets + flat
            sources, targets = (in_tensors, in_flat) if pack else (in_flat, in_tensors)
            memory, positions = _rows_at(sources, nbytes)
            values = memory[positions]
            memory, positions = _rows_at(targets, nbytes)
            memory[positions] = values


def _rows_at(
    addresses: npt.NDArray[np.int64], nbytes: int
) -> tuple[npt.NDArray[Any], npt.NDArray[np.int64]]:
    """An array with a row at every byte, and the only positions at which it may be touched."""
    low = int(addresses.min())
    interface = {
        "version": 3,
        "data": (low, False),
        "typestr": f"|V{nbytes}",
        "shape": (int(addresses.max()) - low + 1,),
        "strides": (1,),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)), addresses - low
