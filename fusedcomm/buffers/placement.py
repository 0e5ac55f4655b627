"""Checks where tensors lie: not in freed storage, not across the buffer, not across each other."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import numpy.typing as npt
import torch

from ..errors import InputError
from ..kernels.table import address_array
from . import checks
from .checks import Keys, Strides
from .overlap import extent_bytes, share_memory

LOW_ADDRESS = 1 << 40
"""A view of freed storage lies at its offset from zero, so one above this needs no closer look.

Sound tensors lie below it too: empty ones, and the heap of a Python that is linked at a fixed
address, such as Debian's.
"""

_SETS_KEPT = 4


def check_not_freed(tensors: Sequence[torch.Tensor], keys: Keys, addresses: list[int]) -> None:
    for index, address in enumerate(addresses):
        if address < LOW_ADDRESS and checks.is_freed(tensors[index], address):
            problem = checks.flaw(tensors[index], written=False)
            raise InputError(f"{checks.label(index, keys)}: {problem}")


class Placement:
    """The checks of one buffer. Gradients move every step, so the usual case is left to numpy.

    With `numels`, the tensors lie end to end in `flat`, and each may be its own view of it.
    """

    def __init__(self, flat: torch.Tensor, numels: Sequence[int] | None) -> None:
        self._flat = flat
        self._offsets = None if numels is None else list(accumulate(numels, initial=0))
        self._passed: list[tuple[Strides, list[int], int, bool]] = []
        self._extents: list[tuple[Strides, npt.NDArray[np.int64]]] = []

    def addresses(
        self, tensors: list[torch.Tensor], keys: Keys, strides: Strides | None, *, written: bool
    ) -> list[int]:
        """Raise unless the tensors are well placed. `strides` comes from `Signature.check`."""
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        low = self._flat.data_ptr()
        for known_strides, known, known_low, writable in self._passed:
            same = known_strides is strides and known_low == low and known == addresses
            if same and (writable or not written):
                return known  # The launcher has this very list, and compares it at no cost.
        if checks.is_freed(self._flat, low):
            raise InputError("the buffer's own storage was freed")
        starts = address_array(addresses)[:-1]
        ends = starts + self._extents_of(tensors, strides)
        if np.count_nonzero(starts < LOW_ADDRESS):
            check_not_freed(tensors, keys, addresses)
        inside = (starts < low + self._flat.nbytes) & (ends > low)
        if np.count_nonzero(inside):
            for index in np.flatnonzero(inside).tolist():
                self._check_inside(tensors[index], index, keys)
        if written:
            # Ranges are apart just if each end, in order, comes no later than the next start.
            starts.sort()
            ends.sort()
            if np.count_nonzero(ends[:-1] > starts[1:]):
                checks.without_repeats(tensors, keys)
        if strides is not None:
            self._passed = [(strides, addresses, low, written), *self._passed[: _SETS_KEPT - 1]]
        return addresses

    def _extents_of(
        self, tensors: list[torch.Tensor], strides: Strides | None
    ) -> npt.NDArray[np.int64]:
        for known, extents in self._extents:
            if known is strides:
                return extents
        extents = np.array([extent_bytes(tensor) for tensor in tensors], dtype=np.int64)
        if strides is not None:
            self._extents = [(strides, extents), *self._extents[: _SETS_KEPT - 1]]
        return extents

    def _check_inside(self, tensor: torch.Tensor, index: int, keys: Keys) -> None:
        flat = self._flat
        in_place = (
            self._offsets is not None
            and tensor.dtype == flat.dtype
            and tensor.is_contiguous()
            and tensor.data_ptr() == flat.data_ptr() + self._offsets[index] * flat.itemsize
        )
        if not in_place and share_memory(tensor, flat):
            raise InputError(
                f"{checks.label(index, keys)}: expected memory outside the buffer, or its own "
                "view of it, got another part of the buffer"
            )
