"""The kernel that moves segments between tensors and a flat buffer.

Each program moves one block: a part of one segment, or several tiny ones. `table.py` describes the
table that it reads, and `launch.py` is its only caller. Everything here counts words, not bytes.

Note [Hints]
`tl.multiple_of` makes accesses 128 bits wide. Each hinted pointer is cast on the spot and used
nowhere else: a hint on a shared pointer would reach an unaligned loop and fault. A hint on the
result of a call, such as `typed_pointer`, is silently lost.
"""

import triton
import triton.language as tl

from . import table as layout

_ENTRY = tl.constexpr(layout.ENTRY)
_PIECES = tl.constexpr(layout.PIECES)
_TILE_WORDS = tl.constexpr(layout.TILE_WORDS)
_WIDE_DIMS = tl.constexpr(layout.WIDE_DIMS)
_CONTIGUOUS = tl.constexpr(layout.CONTIGUOUS)
_SHARED = tl.constexpr(layout.SHARED)
_WIDE_TILE = tl.constexpr(layout.WIDE_TILE)


@triton.jit
def typed_pointer(address: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    # The codes are positions in table.WORDS.
    if WORD == 0:
        pointer = address.to(tl.pointer_type(tl.float16))
    elif WORD == 1:
        pointer = address.to(tl.pointer_type(tl.bfloat16))
    elif WORD == 2:
        pointer = address.to(tl.pointer_type(tl.float32))
    elif WORD == 3:
        pointer = address.to(tl.pointer_type(tl.float64))
    elif WORD == 4:
        pointer = address.to(tl.pointer_type(tl.int8))
    elif WORD == 5:
        pointer = address.to(tl.pointer_type(tl.int16))
    elif WORD == 6:
        pointer = address.to(tl.pointer_type(tl.int32))
    else:
        pointer = address.to(tl.pointer_type(tl.int64))
    return pointer


@triton.jit
def _round_to_odd(wide: tl.tensor) -> tl.tensor:
    """fp64 to fp32, such that rounding on to 16 bits gives what one direct rounding would."""
    near = wide.to(tl.float32)
    back = near.to(tl.float64)
    bits = near.to(tl.int32, bitcast=True)
    odd = (bits - (tl.abs(back) > tl.abs(wide)).to(tl.int32)) | 1
    return tl.where(back == wide, bits, odd).to(tl.float32, bitcast=True)


@triton.jit
def _convert(
    values: tl.tensor, scale: tl.tensor, TARGET: tl.constexpr, DIRECT: tl.constexpr
) -> tl.tensor:
    """Scale in fp32 or wider and round as torch does."""
    result = values
    if TARGET.is_floating():
        if values.dtype.is_fp64() or TARGET.is_fp64():
            wide = values.to(tl.float64) * scale
        else:
            wide = values.to(tl.float32) * scale.to(tl.float32)
        ONCE: tl.constexpr = (DIRECT & 1 and TARGET.is_fp16()) or (DIRECT & 2 and TARGET.is_bf16())
        if TARGET.is_fp64():
            result = wide
        elif ONCE and values.dtype.is_fp64():
            result = _round_to_odd(wide).to(TARGET)
        else:
            result = wide.to(tl.float32).to(TARGET)
        if values.dtype == TARGET:
            # A product by one would rewrite the payload of a NaN.
            result = tl.where(scale == 1.0, values, result)
    return result


@triton.jit
def _measure(
    values: tl.tensor, mask: tl.tensor, STATS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of squares of the values, and zero or, if any is not finite, NaN."""
    squares = tl.zeros((), tl.float64)
    poison = tl.zeros((), tl.float32)
    if STATS:
        if values.dtype.is_fp64():
            wide = tl.where(mask, values, 0.0)
        else:
            wide = tl.where(mask, values.to(tl.float32), 0.0)
        squares = tl.sum(wide * wide).to(tl.float64)
        # Zero times an infinity is NaN. The sum of squares cannot tell: it may merely overflow.
        poison = tl.sum(wide * 0.0).to(tl.float32)
    return squares, poison


@triton.jit
def _copy(
    in_tensor: tl.tensor,
    in_flat: tl.tensor,
    mask: tl.tensor,
    present: tl.tensor | None,
    scale: tl.tensor,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Move the words under `mask`. Where a tensor is not `present`, pack zeros, unpack nothing."""
    if PACK:
        source, target = in_tensor, in_flat
    else:
        source, target = in_flat, in_tensor
    read = mask if present is None else mask & present
    values = _convert(tl.load(source, mask=read), scale, target.dtype.element_ty, DIRECT)
    if PACK and present is not None:
        tl.store(target, tl.where(present, values, tl.zeros_like(values)), mask=mask)
    else:
        tl.store(target, values, mask=read)
    squares, poison = _measure(values, read, STATS)
    return squares, poison


@triton.jit
def strided_offsets(index: tl.tensor, strides: tl.tensor, ndim: tl.tensor) -> tl.tensor:
    """Turn row-major indices into offsets."""
    last = 2 * ndim
    offset = tl.zeros(index.shape, tl.int64)
    dim = 2
    while dim < last:
        size = tl.load(strides + dim).to(index.dtype)
        outer = index // size
        offset += (index - outer * size).to(tl.int64) * tl.load(strides + dim + 1)
        index = outer
        dim += 2
    return offset + index.to(tl.int64) * tl.load(strides + last + 1)


@triton.jit
def _divide(numbers: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotients and remainders by a multiplication, which is exact up to 2^15 on both sides."""
    inverse = 0x7FFFFFFF // divisor.to(tl.uint32) + 1
    quotients = tl.umulhi((2 * numbers).to(tl.uint32), inverse).to(tl.int32)
    return quotients, numbers - quotients * divisor


@triton.jit
def _stir(words: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Swap vectors with near ones, or a tile's column would lie in one bank of shared memory.

    Stirring twice changes nothing.
    """
    return words ^ ((words >> 6) & (7 * VECTOR))


@triton.constexpr_function
def word_bytes(pointer: tl.dtype) -> int:
    return int(pointer.element_ty.primitive_bitwidth) // 8


@triton.constexpr_function
def _vector(one: tl.dtype, other: tl.dtype) -> int:
    """The fewest words that fill 128 bits behind both pointers."""
    return 128 // min(int(pointer.element_ty.primitive_bitwidth) for pointer in (one, other))


@triton.jit
def _move_contiguous(
    first: tl.tensor,
    place: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    TO_WORD: tl.constexpr,
    TO_FLAT: tl.constexpr,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Move `count` words between the addresses `first` and `place`."""
    VECTOR: tl.constexpr = _vector(TO_WORD, TO_FLAT)
    squares = tl.zeros((), tl.float64)
    poison = tl.zeros((), tl.float32)
    done = tl.zeros((), tl.int32)
    if (first | place) % 16 == 0:
        done = count // VECTOR * VECTOR
        lanes = tl.arange(0, BLOCK)
        wide_tensor = tl.multiple_of(first.to(TO_WORD), 16) + lanes  # See Note [Hints].
        wide_flat = tl.multiple_of(place.to(TO_FLAT), 16) + lanes
        squares, poison = _copy(
            wide_tensor, wide_flat, lanes < done, None, scale, PACK, STATS, DIRECT
        )
    while done < count:
        words = done + tl.arange(0, 2048)
        in_tensor, in_flat = first.to(TO_WORD) + words, place.to(TO_FLAT) + words
        more, bad = _copy(in_tensor, in_flat, words < count, None, scale, PACK, STATS, DIRECT)
        squares += more
        poison += bad
        done += 2048
    return squares, poison


@triton.jit
def _move_pieces(
    pieces: tl.tensor,
    addresses: tl.tensor,
    flat: tl.tensor,
    scale: tl.tensor,
    TO_WORD: tl.constexpr,
    TO_FLAT: tl.constexpr,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Move the pieces of a shared block side by side, each as wide as its addresses allow."""
    VECTOR: tl.constexpr = _vector(TO_WORD, TO_FLAT)
    LANES: tl.constexpr = BLOCK // _PIECES // VECTOR  # The vectors that a piece has room for.
    vectors = tl.arange(0, _PIECES * LANES)
    entry, lane = pieces + vectors // LANES * _ENTRY, vectors % LANES
    address = tl.load(addresses + tl.load(entry))
    first = address + tl.load(entry + 1) * word_bytes(TO_WORD)
    place = flat + tl.load(entry + 2) * word_bytes(TO_FLAT)
    count = tl.load(entry + 3).to(tl.int32) & 0xFFFF
    present = address != 0
    wide = tl.where((first | place) % 16 == 0, count // VECTOR * VECTOR, 0)
    squares = tl.zeros((), tl.float64)
    poison = tl.zeros((), tl.float32)
    left = tl.max(count - wide)
    done = 0
    while done < left:  # Before the wide part, so that the two share registers.
        words = wide + done + lane
        in_tensor, in_flat = first.to(TO_WORD) + words, place.to(TO_FLAT) + words
        more, bad = _copy(in_tensor, in_flat, words < count, present, scale, PACK, STATS, DIRECT)
        squares += more
        poison += bad
        done += LANES
    # Rounded down, so that the hints also hold where nothing is moved. See Note [Hints].
    span = lane[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    wide_tensor = tl.multiple_of((first & -16).to(TO_WORD), 16)[:, None] + span
    wide_flat = tl.multiple_of((place & -16).to(TO_FLAT), 16)[:, None] + span
    mask = (lane * VECTOR < wide)[:, None]
    more, bad = _copy(wide_tensor, wide_flat, mask, present[:, None], scale, PACK, STATS, DIRECT)
    return squares + more, poison + bad


@triton.jit
def _vectors(
    heads: tl.tensor,
    base: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    strides: tl.tensor,
    POINTER: tl.constexpr,
    VECTOR: tl.constexpr,
    IN_TENSOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and a mask for the vectors that begin at the words `heads` of one side of a tile."""
    pitch = tl.load(strides).to(tl.int32)
    # Held inside the tile, so that the hint also holds where nothing is moved. See Note [Hints].
    inside = tl.minimum(heads, rows * columns - VECTOR)
    if IN_TENSOR:
        column, row = _divide(inside, rows)
        index = start.to(tl.int32) + row * pitch + column
        offset = strided_offsets(index.to(tl.uint32), strides, _WIDE_DIMS)
    else:
        row, column = _divide(inside, columns)
        offset = (row * pitch + column).to(tl.int64)
    first = tl.multiple_of((base + offset * word_bytes(POINTER)).to(POINTER), 16)
    return first[:, None] + tl.arange(0, VECTOR)[None, :], (heads == inside)[:, None]


@triton.jit
def _move_wide_tile(
    address: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    strides: tl.tensor,
    scale: tl.tensor,
    TO_WORD: tl.constexpr,
    TO_FLAT: tl.constexpr,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Vectors run down the tile's columns in the tensor, and along its rows in the buffer.

    In between, the gather transposes the tile in shared memory.
    """
    VECTOR: tl.constexpr = _vector(TO_WORD, TO_FLAT)
    TILE: tl.constexpr = BLOCK if BLOCK < _TILE_WORDS else _TILE_WORDS
    SOURCE: tl.constexpr = TO_WORD if PACK else TO_FLAT
    TARGET: tl.constexpr = TO_FLAT if PACK else TO_WORD
    if PACK:
        origin, goal, source_run, target_run = address, place, rows, columns
    else:
        origin, goal, source_run, target_run = place, address, columns, rows
    heads = tl.arange(0, TILE // VECTOR) * VECTOR
    stirred = _stir(heads, VECTOR)
    source, mask = _vectors(stirred, origin, start, rows, columns, strides, SOURCE, VECTOR, PACK)
    values = _convert(tl.load(source, mask=mask), scale, TARGET.element_ty, DIRECT)
    squares, poison = _measure(values, mask, STATS)
    run, within = _divide(tl.arange(0, TILE), target_run)
    positions = _stir((within * source_run + run) & (TILE - 1), VECTOR)
    turned = tl.gather(tl.reshape(values, (TILE,)), positions, 0)
    # Only now: held across the gather, these pointers would not fit the registers.
    target, mask = _vectors(heads, goal, start, rows, columns, strides, TARGET, VECTOR, not PACK)
    tl.store(target, tl.reshape(turned, values.shape), mask=mask)
    return squares, poison


@triton.jit
def _move_strided(
    address: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    strides: tl.tensor,
    scale: tl.tensor,
    TO_WORD: tl.constexpr,
    TO_FLAT: tl.constexpr,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Word by word, in the order of the target. The cache holds the source's side of a tile."""
    pitch, ndim = tl.load(strides).to(tl.int32), tl.load(strides + 1).to(tl.int32)
    squares = tl.zeros((), tl.float64)
    poison = tl.zeros((), tl.float32)
    done = 0
    while done < rows * columns:  # Few at a time: 64-bit indices take many registers.
        words = done + tl.arange(0, 512)
        if PACK:
            row, column = _divide(words, columns)
        else:
            column, row = _divide(words, rows)
        skipped = row * pitch + column
        in_tensor = address.to(TO_WORD) + strided_offsets(start + skipped, strides, ndim)
        in_flat, mask = place.to(TO_FLAT) + skipped, words < rows * columns
        more, bad = _copy(in_tensor, in_flat, mask, None, scale, PACK, STATS, DIRECT)
        squares += more
        poison += bad
        done += 512
    return squares, poison


@triton.jit
def _move_block(
    address: tl.tensor,
    addresses: tl.tensor,
    base: tl.tensor,
    place: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    kind: tl.tensor,
    details: tl.tensor,
    scale: tl.tensor,
    TO_WORD: tl.constexpr,
    TO_FLAT: tl.constexpr,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if kind == _CONTIGUOUS:
        first = address + start * word_bytes(TO_WORD)
        squares, poison = _move_contiguous(
            first, place, columns, scale, TO_WORD, TO_FLAT, PACK, STATS, BLOCK, DIRECT
        )
    elif kind == _SHARED:
        squares, poison = _move_pieces(
            details, addresses, base, scale, TO_WORD, TO_FLAT, PACK, STATS, BLOCK, DIRECT
        )
    elif (kind == _WIDE_TILE) & ((address | place) % 16 == 0):
        squares, poison = _move_wide_tile(
            address, place, start, rows, columns, details, scale,
            TO_WORD, TO_FLAT, PACK, STATS, BLOCK, DIRECT,
        )  # fmt: skip
    else:
        squares, poison = _move_strided(
            address, place, start, rows, columns, details, scale,
            TO_WORD, TO_FLAT, PACK, STATS, BLOCK, DIRECT,
        )  # fmt: skip
    return squares, poison


@triton.jit
def _zero(place: tl.tensor, rows: tl.tensor, columns: tl.tensor, strides: tl.tensor) -> None:
    """Only a tile has strides to read, and only it needs them."""
    pitch = tl.load(strides, mask=rows > 1, other=0).to(tl.int32)
    done = 0
    while done < rows * columns:
        words = done + tl.arange(0, 1024)
        row, column = _divide(words, columns)
        tl.store(place + (row * pitch + column), 0.0, mask=row < rows)
        done += 1024


@triton.jit
def _total(squares: tl.tensor, poison: tl.tensor, scratch: tl.tensor, stats: tl.tensor) -> None:
    """Every program leaves its part; the last to arrive adds them in block order.

    The order of the additions is fixed, so the total is the same on every run. `scratch` holds a
    counter, which is zero between launches, and then one sum a block. The counter's low half counts
    the programs that have arrived, and its high half those that saw a non-finite value.
    """
    blocks = tl.num_programs(0)
    parts = scratch + 1
    tl.store(parts + tl.program_id(0), squares)
    tl.debug_barrier()
    counter = scratch.to(tl.pointer_type(tl.int64))
    own = ((poison != 0.0).to(tl.int64) << 32) + 1
    seen = tl.atomic_add(counter, own, sem="acq_rel", scope="gpu") + own
    if seen.to(tl.int32) == blocks:
        tl.debug_barrier()
        sums = tl.zeros((2048,), tl.float64)
        done = 0
        while done < blocks:
            lanes = done + tl.arange(0, 2048)
            sums += tl.load(parts + lanes, mask=lanes < blocks, other=0.0, volatile=True)
            done += 2048
        tl.store(stats, tl.sum(sums))
        tl.store(stats + 1, (seen >> 32 > 0).to(tl.float64))
        tl.store(counter, 0)


@triton.jit(
    do_not_specialize=["flat", "scale_bits"],
    do_not_specialize_on_alignment=["table", "addresses", "scratch", "stats"],
)
def move(
    table: tl.tensor,
    addresses: tl.tensor,
    flat: tl.int64,
    scale_bits: tl.int64,  # A float argument would be cut to fp32.
    scratch: tl.tensor,
    stats: tl.tensor,
    PACK: tl.constexpr,
    WORDS: tl.constexpr,  # Bit set of the word types among the tensors.
    FLAT: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIRECT: tl.constexpr,  # Bit set of the 16-bit types that fp64 reaches in one rounding, not two.
) -> None:
    entry = table + _ENTRY * tl.program_id(0).to(tl.int64)
    slot, start = tl.load(entry), tl.load(entry + 1)
    offset, form = tl.load(entry + 2), tl.load(entry + 3)
    # The mask is always true. Without it the compiler puts off each load until its first use,
    # and the program waits for memory once more for each.
    address = tl.load(addresses + (slot & 0xFFFFFFFF), mask=(start | offset | form) >= 0, other=0)
    details = table + (slot >> 32)
    columns, rows = form.to(tl.int32) & 0xFFFF, form.to(tl.int32) >> 16
    word, kind = (form >> 32).to(tl.int32) & 0xFFFF, (form >> 48).to(tl.int32)
    base = flat.to(tl.int64)
    TO_FLAT: tl.constexpr = typed_pointer(base, FLAT).dtype
    place = base + offset * word_bytes(TO_FLAT)
    scale = scale_bits.to(tl.int64).to(tl.float64, bitcast=True)

    squares = tl.zeros((), tl.float64)
    poison = tl.zeros((), tl.float32)
    if (address != 0) | (kind == _SHARED):
        for WORD in tl.static_range(8):
            if (WORDS >> WORD) & 1:  # noqa: SIM102 (one is settled at compile time)
                if word == WORD:
                    squares, poison = _move_block(
                        address, addresses, base, place, start, rows, columns, kind, details, scale,
                        typed_pointer(base, WORD).dtype, TO_FLAT, PACK, STATS, BLOCK, DIRECT,
                    )  # fmt: skip
    elif PACK:  # Padding, or a tensor that is absent.
        _zero(place.to(TO_FLAT), rows, columns, details)
    if STATS:
        _total(squares, poison, scratch, stats)
