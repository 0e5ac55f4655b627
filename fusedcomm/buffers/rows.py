"""Moves many tiny CPU tensors by address, as the kernel does on a GPU.

torch spends longer on dispatching the copy of a tiny tensor than on its bytes. Here segments of one
size are rows of one array, which numpy gathers and scatters in a single call each. Rows that lie
end to end in the buffer are copied once, and others twice.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt

from ..kernels.table import Segment, address_array

# Each size costs a few calls. Outside these, torch is as quick.
_MOST_BYTES = 4096
_FEWEST_ROWS = 64
_LINE = 64  # torch's allocator aligns to it.
_PART_COST = 8  # torch must first cut a view for a part of a tensor.

_Addresses = npt.NDArray[np.int64]


class Rows:
    """Takes the segments that pay, of those given: of contiguous tensors that need no cast."""

    def __init__(self, segments: Sequence[Segment], numels: Sequence[int], itemsize: int) -> None:
        by_size: dict[int, list[Segment]] = defaultdict(list)
        for segment in segments:
            by_size[segment.length * itemsize].append(segment)
        self.taken: set[int] = set()  # By offset.
        self._groups = []
        self._ready: tuple[list[int], int, bool, list[Callable[[], object]]] = [], 0, False, []
        for nbytes, group in by_size.items():
            rows = sum(1 if each.length == numels[each.tensor] else _PART_COST for each in group)
            if nbytes <= _MOST_BYTES and rows >= _FEWEST_ROWS:
                indices, starts, _, offsets = np.array(group, dtype=np.int64).T
                self._groups.append((nbytes, indices, starts * itemsize, offsets * itemsize))
                self.taken.update(offsets.tolist())

    def move(self, addresses: list[int], flat: int, *, pack: bool) -> None:
        """The caller vouches for the memory at every address."""
        ready = self._ready
        if ready[0] is not addresses or ready[1:3] != (flat, pack):
            array = address_array(addresses)
            moves = [
                _move(nbytes, array[indices] + starts, offsets + flat, pack)
                for nbytes, indices, starts, offsets in self._groups
            ]
            ready = self._ready = addresses, flat, pack, moves
        for move in ready[3]:
            move()


def _move(
    nbytes: int, in_tensors: _Addresses, in_flat: _Addresses, pack: bool
) -> Callable[[], object]:
    memory, positions = _rows_at(in_tensors, nbytes)
    if in_flat[-1] - in_flat[0] != (len(in_flat) - 1) * nbytes:
        own, places = _rows_at(in_flat, nbytes)
        if pack:
            return lambda: own.__setitem__(places, memory[positions])
        return lambda: memory.__setitem__(positions, own[places])
    first = int(in_flat[0])
    rows = _array(first, nbytes, len(in_flat), nbytes)
    if not pack:
        return lambda: memory.__setitem__(positions, rows)
    if (nbytes | int(np.bitwise_or.reduce(positions))) % _LINE:
        return lambda: rows.__setitem__(..., memory[positions])
    # `take` writes in place, but would first copy all of an array whose items overlap.
    wanted = (positions[:, None] // _LINE + np.arange(nbytes // _LINE)).ravel()
    lines = _array(int(in_tensors.min()), _LINE, int(wanted.max()) + 1, _LINE)
    out = _array(first, _LINE, len(wanted), _LINE)
    return lambda: lines.take(wanted, out=out, mode="clip")


def _rows_at(addresses: _Addresses, nbytes: int) -> tuple[npt.NDArray[Any], _Addresses]:
    """An array with a row at every byte, and the only positions at which it may be touched."""
    low = int(addresses.min())
    return _array(low, nbytes, int(addresses.max()) - low + 1, 1), addresses - low


def _array(address: int, itemsize: int, count: int, stride: int) -> npt.NDArray[Any]:
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{itemsize}",
        "shape": (count,),
        "strides": (stride,),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
