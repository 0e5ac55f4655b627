"""The memory that is in flight, so that two submissions cannot race on it."""

from bisect import bisect_left, insort
from collections.abc import Iterable

import torch

Range = tuple[int, int, str]  # First byte, the one after the last, and the job's name.


def ranges_of(tensors: Iterable[torch.Tensor], name: str) -> list[Range]:
    """Of a strided tensor only the first element counts: another may lie in its gaps."""
    ranges = []
    for tensor in tensors:
        if nbytes := tensor.nbytes:
            start = tensor.data_ptr()
            ranges.append((start, start + (nbytes if tensor.is_contiguous() else 1), name))
    return ranges


class Ranges:
    def __init__(self) -> None:
        self._sorted: list[Range] = []

    def holder(self, ranges: list[Range]) -> str | None:
        """The name on a range here that overlaps one of these."""
        held = self._sorted
        for start, stop, _ in ranges if held else ():
            at = bisect_left(held, (stop,))
            if at and held[at - 1][1] > start:
                return held[at - 1][2]
        return None

    def add(self, ranges: list[Range]) -> None:
        for each in ranges:
            insort(self._sorted, each)

    def remove(self, ranges: list[Range]) -> None:
        for each in ranges:
            del self._sorted[bisect_left(self._sorted, each)]
