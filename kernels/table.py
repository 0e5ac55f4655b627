"""The table that tells each program of the kernel what to move.

The kernel moves *words*. A word is one element, or half of a complex one. Types that it cannot
scale travel as integers of their width.

The table is one int64 array of *entries*, each of four values: slot, start, offset and form.

    blocks   one entry per program, with all that it needs but the tensor's address
    pieces   PIECES entries per shared block, each for a few words of a tiny segment
    strides  per strided tensor: pitch, ndim, and (size, stride) pairs, innermost first

`slot` indexes a second array with one address per tensor and a zero at the end, for padding. The
addresses are kept apart because they change every step, while the table does not. The high half of
`slot` is the position of the block's pieces or strides, if it has any.

An entry covers `rows` runs of `columns` words, `pitch` apart, from word `start` of the tensor in
row-major order and from `offset` in the buffer. Only a tile has more than one row. `form` holds
columns, rows, the word type and the kind in 16 bits each, lowest first.
"""

import math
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
# The kinds of block. A wide tile has a shape and strides that allow 128-bit accesses.
CONTIGUOUS, SHARED, STRIDED, WIDE_TILE = range(4)
ENTRY = 4
PIECES = 32
TILE_WORDS = 4096  # At most. More would not fit the registers.
WIDE_DIMS = 3  # A wide tile reads just so many sizes and strides, and so all at once.
_BLOCK_BYTES = 16384
_TILE_COLUMNS = 64
_MOST_IN_VECTOR = 16
_MOST_SPAN = 2**31 - 1  # Within a tile, the kernel counts in 32 bits.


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


class _Area(NamedTuple):
    """A rectangle of words, and the size of the entries that it is cut into."""

    slot: int
    start: int
    offset: int
    traits: int  # The high half of the form.
    columns: int
    columns_each: int
    rows: int = 1
    rows_each: int = 1


class _Strided(NamedTuple):
    """A tensor seen as a matrix, whose rows lie next to each other in memory if any dimension does.

    In the buffer the columns do, so both sides of a tile of it are made of long runs.
    """

    position: int  # Among the strides.
    pitch: int  # Words in a row; zero if the tensor is best moved in row-major order.
    vector: int  # Words in 128 bits if its tiles are wide, else one.


def build_table(
    segments: Sequence[Segment], tensors: Sequence[Geometry], flat_dtype: torch.dtype
) -> Table:
    flat_word = word_of(flat_dtype)
    words = {dtype: word_of(dtype) for dtype in {tensor.dtype for tensor in tensors}}
    tensor_words = set(words.values()) or {flat_word}
    block_words = _BLOCK_BYTES // max(WORDS[word].itemsize for word in (flat_word, *tensor_words))
    piece_words = block_words // PIECES
    per_element = 2 if flat_dtype.is_complex else 1

    strides: list[int] = []
    described: list[tuple[int, _Strided | None]] = []
    for tensor in tensors:
        strided = None
        if dims := collapse(tensor):
            vector = 16 // (min(tensor.dtype.itemsize, flat_dtype.itemsize) // per_element)
            strided = _Strided(len(strides), *_as_matrix(dims, per_element, vector))
            strides += [
                strided.pitch,
                len(dims) // 2,
                *dims,
                *[1, 0] * (WIDE_DIMS - len(dims) // 2),
            ]
        described.append((words[tensor.dtype], strided))
    described.append((min(tensor_words), None))  # Padding goes with any word type.

    areas: list[tuple[int, ...]] = []
    tiny: dict[int, list[tuple[int, ...]]] = {word: [] for word in sorted(tensor_words)}
    for index, start, length, offset in segments:
        slot = len(tensors) if index == PADDING else index
        start, length, offset = start * per_element, length * per_element, offset * per_element
        word, strided = described[slot]
        if strided is not None:
            areas += _tiles(slot, start, length, offset, word, strided, block_words)
        elif length <= block_words // 2:
            # The fields of an _Area. Thousands of these are quicker made as plain tuples.
            tiny[word].append((slot, start, offset, 0, length, piece_words, 1, 1))
        else:
            # A partition may begin anywhere. A short head puts the rest on the aligned path.
            if head := -start % _MOST_IN_VECTOR:
                tiny[word].append(_Area(slot, start, offset, 0, head, piece_words))
            areas.append(_Area(slot, start + head, offset + head, word, length - head, block_words))

    entries, blocks = _join(_cut(areas), {w: _cut(own) for w, own in tiny.items() if own}, strides)
    return Table(entries, blocks, block_words, sum(1 << word for word in tensor_words), flat_word)


def address_array(addresses: Sequence[int]) -> npt.NDArray[np.int64]:
    """The addresses, and the zero that padding points to."""
    array = np.empty(len(addresses) + 1, dtype=np.int64)
    # Several times faster than numpy's own way with a list.
    struct.pack_into(f"{len(array)}q", array.data, 0, *addresses, 0)
    return array


def collapse(tensor: Geometry) -> list[int]:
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


def _as_matrix(dims: list[int], per_element: int, vector: int) -> tuple[int, int]:
    """The pitch, and `vector` if such runs fit both down the columns and along the rows."""
    sizes, strides = dims[::2], dims[1::2]
    first = per_element - 1  # The halves of a complex number stay together.
    nearest = min(range(first, len(sizes)), key=lambda dim: strides[dim] or math.inf, default=first)
    if nearest == first:
        return 0, 1
    pitch = math.prod(sizes[:nearest])
    others = strides[:nearest] + strides[nearest + 1 :]
    wide = (
        strides[nearest] == 1
        and len(sizes) <= WIDE_DIMS
        and not any(value % vector for value in (sizes[nearest], *others))
        and (pitch % vector == 0 or pitch < 2 * _TILE_COLUMNS)  # Short rows are not cut.
        # The kernel finds the vectors of a wide tile with 32-bit divisions.
        and math.prod(sizes) <= _MOST_SPAN
    )
    return pitch, vector if wide else 1


def _tiles(
    slot: int, start: int, length: int, offset: int, word: int, tensor: _Strided, block_words: int
) -> list[_Area]:
    """Whole rows go in tiles, and what a partition leaves before and after them in order."""
    slot |= tensor.position << 32
    pitch, stop = tensor.pitch, start + length
    low = high = stop
    areas = []
    if pitch:
        unit = pitch * tensor.vector
        low = min(start + -start % unit, stop)
        high = max(stop - stop % unit, low)
    if low < high:
        rows, tile_words = (high - low) // pitch, min(block_words, TILE_WORDS)
        columns = pitch if pitch < 2 * _TILE_COLUMNS else _TILE_COLUMNS
        rows_each = min(tile_words // columns // _MOST_IN_VECTOR * _MOST_IN_VECTOR, rows)
        rows_each = min(rows_each, _MOST_SPAN // pitch or 1)
        # A matrix of few rows gets longer ones.
        columns = max(columns, tile_words // rows_each // _TILE_COLUMNS * _TILE_COLUMNS)
        traits = word | (WIDE_TILE if tensor.vector > 1 else STRIDED) << 16
        areas.append(
            _Area(slot, low, offset + low - start, traits, pitch, columns, rows, rows_each)
        )
    for begin, end in (start, low), (high, stop):
        if begin < end:
            place = offset + begin - start
            areas.append(_Area(slot, begin, place, word | STRIDED << 16, end - begin, block_words))
    return areas


def _cut(areas: Sequence[tuple[int, ...]]) -> npt.NDArray[np.int64]:
    """The entries of the areas, one to a line."""
    if not areas:
        return np.empty((0, ENTRY), dtype=np.int64)
    fields = np.array(areas, dtype=np.int64).T
    *_, columns, columns_each, rows, rows_each = fields
    across = -(-columns // columns_each)
    counts = across * -(-rows // rows_each)
    ends = counts.cumsum()
    row, column = np.divmod(
        np.arange(ends[-1]) - (ends - counts).repeat(counts), across.repeat(counts)
    )
    slot, start, offset, traits, columns, columns_each, rows, rows_each = fields.repeat(counts, 1)
    row *= rows_each
    column *= columns_each
    skipped = row * columns + column
    form = np.minimum(columns - column, columns_each) | np.minimum(rows - row, rows_each) << 16
    return np.array([slot, start + skipped, offset + skipped, form | traits << 32]).T


def _join(
    own: npt.NDArray[np.int64], pieces: dict[int, npt.NDArray[np.int64]], strides: list[int]
) -> tuple[npt.NDArray[np.int64], int]:
    """The table and its number of blocks. Pieces of one word type share blocks, which go first."""
    shared_words = [word for word, some in pieces.items() for _ in range(0, len(some), PIECES)]
    shared = len(shared_words)
    blocks = shared + len(own)
    position = ENTRY * (blocks + shared * PIECES)
    table = np.zeros(position + len(strides), dtype=np.int64)
    table[position:] = strides
    entries = table[:position].reshape(-1, ENTRY)
    entries[:shared, 0] = ENTRY * (blocks + PIECES * np.arange(shared, dtype=np.int64)) << 32
    entries[:shared, 3] = [(word | SHARED << 16) << 32 for word in shared_words]
    entries[shared:blocks] = own
    entries[shared:blocks, 0] += position << 32
    line = blocks
    for some in pieces.values():
        entries[line : line + len(some)] = some
        line += len(some) + -len(some) % PIECES  # What is left of the last block stays empty.
    return table, blocks
