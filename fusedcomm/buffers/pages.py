"""Fresh memory that is about to be written in full.

On the host, the faults on first touching a large tensor can cost more than receiving it. With huge
pages there are 512 times fewer, so we ask for those, as numpy does and torch does not.
"""

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

_HUGE_PAGE = 2 << 20


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return _advised(torch.empty(shape, dtype=dtype, device=device))


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return _advised(torch.empty_like(tensor))


def _advised(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.is_cpu and tensor.layout is torch.strided
    if dense and tensor.nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        # It is only advice: a kernel that refuses it is slower, not wrong.
        _madvise()(tensor.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
