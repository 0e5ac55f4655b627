"""The table that tells each program of the kernel what to move.

The kernel moves *words*. A word is one element, or half of a complex one. Types that it cannot
scale travel as integers of their width.

The table is one int64 array in three parts:

    blocks   per program, the position of its segment's row
    rows     per segment: slot, start, length, offset, first block, word type, dims position, ndim
    dims     per strided tensor: (size, stride) pairs, innermost first

`slot` indexes a second array with one address per tensor and a zero at the end, for padding. The
addresses are kept apart because they change every step, while the table does not. `ndim` is zero
for a contiguous tensor.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

PADDING = -1
WORDS = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
)
FLOATS = WORDS[:4]
_BLOCK_BYTES = 16384
_ROW = 8


class Segment(NamedTuple):
    """Elements `start` to `start + length` of a tensor, row-major, at `offset` in the buffer."""

    tensor: int  # An index into the tensors, or PADDING.
    start: int
    length: int
    offset: int


class Geometry(NamedTuple):
    """All that the kernel needs to know of a tensor, but for its address."""

    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]


class Table(NamedTuple):
    entries: npt.NDArray[np.int64]
    blocks: int
    block_words: int
    tensor_words: int  # A bit set over WORDS.
    flat_word: int


def word_of(dtype: torch.dtype) -> int:
    """The position in WORDS of the type that `dtype` travels as."""
    real = dtype.to_real() if dtype.is_complex else dtype
    return WORDS.index(real) if real in FLOATS else 3 + real.itemsize.bit_length()


def build_table(
    segments: Sequence[Segment], tensors: Sequence[Geometry], flat_dtype: torch.dtype
) -> Table:
    flat_word = word_of(flat_dtype)
    words = {dtype: word_of(dtype) for dtype in {tensor.dtype for tensor in tensors}}
    widest = max(WORDS[word].itemsize for word in (flat_word, *words.values()))
    block_words = _BLOCK_BYTES // widest
    per_element = 2 if flat_dtype.is_complex else 1

    dims: list[int] = []
    described = []
    for tensor in tensors:
        own = _collapse(tensor)
        described.append((words[tensor.dtype], len(dims), len(own) // 2))
        dims += own
    described.append((flat_word, 0, 0))

    rows = []
    for index, *span in segments:
        slot = len(tensors) if index == PADDING else index
        start, length, offset = (value * per_element for value in span)
        # A partition may begin anywhere. A short head puts the rest on the aligned path.
        head = -start % 16 if length > block_words else 0
        if head:
            rows.append((slot, start, head, offset, 0, *described[slot]))
        rows.append((slot, start + head, length - head, offset + head, 0, *described[slot]))

    array = np.array(rows, dtype=np.int64).reshape(-1, _ROW)
    counts = -(-array[:, 2] // block_words)
    blocks = int(counts.sum())
    array[:, 4] = np.cumsum(counts) - counts
    array[:, 6] += blocks + array.size
    positions = np.repeat(blocks + _ROW * np.arange(len(array), dtype=np.int64), counts)
    entries = np.concatenate([positions, array.ravel(), np.array(dims, dtype=np.int64)])
    tensor_words = sum(1 << word for word in set(words.values()))
    return Table(entries, blocks, block_words, tensor_words, flat_word)


def address_array(addresses: Sequence[int]) -> npt.NDArray[np.int64]:
    """The addresses, and the zero that padding points to."""
    array = np.empty(len(addresses) + 1, dtype=np.int64)
    # Several times faster than numpy's own way with a list.
    struct.pack_into(f"{len(array)}q", array.data, 0, *addresses, 0)
    return array


def _collapse(tensor: Geometry) -> list[int]:
    """Sizes and strides in words, innermost first and with neighbours merged; none if dense."""
    per_element = 2 if tensor.dtype.is_complex else 1
    dims = [2, 1] if per_element == 2 else []
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.strides)):
        if size == 1:
            continue
        if dims and stride * per_element == dims[-2] * dims[-1]:
            dims[-2] *= size
        else:
            dims += [size, stride * per_element]
    return [] if len(dims) == 2 and dims[1] == 1 else dims
