"""The one kernel: it moves segments between tensors and a flat buffer.

Each program moves one block of one segment. `table.py` describes the table that it reads, and
`launch.py` is its only caller. Everything here counts words, not bytes.
"""

import triton
import triton.language as tl


@triton.jit
def _pointer(address: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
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
def _convert(values: tl.tensor, scale: tl.tensor, TARGET: tl.constexpr) -> tl.tensor:
    """Scale in fp32 or wider and round as torch does, which reaches 16 bits by way of fp32."""
    result = values
    if TARGET.is_floating():
        if values.dtype.is_fp64() or TARGET.is_fp64():
            wide = values.to(tl.float64) * scale
        else:
            wide = values.to(tl.float32) * scale.to(tl.float32)
        if TARGET.is_fp64():  # noqa: SIM108
            result = wide
        else:
            result = wide.to(tl.float32).to(TARGET)
        if values.dtype == TARGET:
            # A product by one would rewrite the payload of a NaN.
            result = tl.where(scale == 1.0, values, result)
    return result


@triton.jit
def _copy(
    in_tensor: tl.tensor,
    in_flat: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Move one tile. Returns the sum of squares of what was written, and its non-finite count."""
    if PACK:
        source, target = in_tensor, in_flat
    else:
        source, target = in_flat, in_tensor
    values = _convert(tl.load(source, mask=mask), scale, target.dtype.element_ty)
    tl.store(target, values, mask=mask)
    squares = tl.zeros((), tl.float64)
    non_finite = tl.zeros((), tl.int32)
    if STATS:
        if values.dtype.is_fp64():
            wide = tl.where(mask, values, 0.0)
        else:
            wide = tl.where(mask, values.to(tl.float32), 0.0)
        squares = tl.sum(wide * wide).to(tl.float64)
        non_finite = tl.sum(tl.where(tl.abs(wide) < float("inf"), 0, 1))
    return squares, non_finite


@triton.jit
def _strided(index: tl.tensor, dims: tl.tensor, ndim: tl.tensor) -> tl.tensor:
    """Turn row-major indices into offsets. `dims` holds (size, stride), innermost first."""
    offset = tl.zeros_like(index)
    dim = 0
    while dim < ndim - 1:
        size = tl.load(dims + 2 * dim)
        outer = index // size
        offset += (index - outer * size) * tl.load(dims + 2 * dim + 1)
        index = outer
        dim += 1
    return offset + index * tl.load(dims + 2 * ndim - 1)


@triton.jit
def _move_block(
    address: tl.tensor,
    flat: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    dims: tl.tensor,
    ndim: tl.tensor,
    scale: tl.tensor,
    PACK: tl.constexpr,
    WORD: tl.constexpr,
    FLAT: tl.constexpr,
    STATS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Move `count` words between word `start` of the tensor at `address` and address `flat`."""
    WIDTH: tl.constexpr = _pointer(address, WORD).dtype.element_ty.primitive_bitwidth // 8
    FLAT_WIDTH: tl.constexpr = _pointer(flat, FLAT).dtype.element_ty.primitive_bitwidth // 8
    VECTOR: tl.constexpr = 16 // (WIDTH if WIDTH < FLAT_WIDTH else FLAT_WIDTH)
    squares = tl.zeros((), tl.float64)
    non_finite = tl.zeros((), tl.int32)
    done = tl.zeros((), tl.int32)
    if ndim == 0:
        first = address + start * WIDTH
        if (first | flat) % 16 == 0:
            # These pointers are cast here and used nowhere else: a hint on a shared pointer
            # would reach the unaligned loop below and fault.
            done = count // VECTOR * VECTOR
            lanes = tl.arange(0, BLOCK)
            wide_tensor = tl.multiple_of(_pointer(first, WORD), 16) + lanes
            wide_flat = tl.multiple_of(_pointer(flat, FLAT), 16) + lanes
            squares, non_finite = _copy(wide_tensor, wide_flat, lanes < done, scale, PACK, STATS)
        while done < count:
            words = done + tl.arange(0, 2048)
            in_tensor = _pointer(address, WORD) + start + words
            in_flat = _pointer(flat, FLAT) + words
            more, bad = _copy(in_tensor, in_flat, words < count, scale, PACK, STATS)
            squares += more
            non_finite += bad
            done += 2048
    else:
        while done < count:  # Small tiles: 64-bit indices take many registers.
            tile = done + tl.arange(0, 512)
            scattered = _pointer(address, WORD) + _strided(start + tile, dims, ndim)
            in_order = _pointer(flat, FLAT) + tile
            more, bad = _copy(scattered, in_order, tile < count, scale, PACK, STATS)
            squares += more
            non_finite += bad
            done += 512
    return squares, non_finite


@triton.jit
def _total(squares: tl.tensor, non_finite: tl.tensor, scratch: tl.tensor, stats: tl.tensor) -> None:
    """Every program leaves its part; the last to arrive adds them in block order.

    The order of the additions is fixed, so the total is the same on every run. `scratch` holds the
    count of arrivals, which is zero between launches, and then two words a block.
    """
    blocks = tl.num_programs(0)
    parts = scratch + 1
    tl.store(parts + tl.program_id(0), squares)
    tl.store(parts + blocks + tl.program_id(0), non_finite.to(tl.float64))
    tl.debug_barrier()
    arrivals = scratch.to(tl.pointer_type(tl.int32))
    if tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == blocks - 1:
        tl.debug_barrier()
        sums = tl.zeros((1024,), tl.float64)
        counts = tl.zeros((1024,), tl.float64)
        done = 0
        while done < blocks:
            lanes = done + tl.arange(0, 1024)
            sums += tl.load(parts + lanes, mask=lanes < blocks, other=0.0, volatile=True)
            counts += tl.load(parts + blocks + lanes, mask=lanes < blocks, other=0.0, volatile=True)
            done += 1024
        tl.store(stats, tl.sum(sums))
        tl.store(stats + 1, (tl.sum(counts) > 0).to(tl.float64))
        tl.store(arrivals, 0)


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
) -> None:
    block = tl.program_id(0)
    row = table + tl.load(table + block)
    address = tl.load(addresses + tl.load(row))
    skipped = (block - tl.load(row + 4)) * BLOCK
    start = tl.load(row + 1) + skipped
    count = tl.minimum(tl.load(row + 2) - skipped, BLOCK).to(tl.int32)
    base = flat.to(tl.int64)
    WIDTH: tl.constexpr = _pointer(base, FLAT).dtype.element_ty.primitive_bitwidth // 8
    place = base + (tl.load(row + 3) + skipped) * WIDTH
    word = tl.load(row + 5)
    dims = table + tl.load(row + 6)
    ndim = tl.load(row + 7).to(tl.int32)
    scale = scale_bits.to(tl.int64).to(tl.float64, bitcast=True)

    squares = tl.zeros((), tl.float64)
    non_finite = tl.zeros((), tl.int32)
    if address != 0:
        for WORD in tl.static_range(8):
            if (WORDS >> WORD) & 1:  # noqa: SIM102 (one is settled at compile time)
                if word == WORD:
                    squares, non_finite = _move_block(
                        address, place, start, count, dims, ndim, scale,
                        PACK, WORD, FLAT, STATS, BLOCK,
                    )  # fmt: skip
    elif PACK:  # Padding, or a tensor that is absent.
        done = 0
        while done < count:
            lanes = done + tl.arange(0, 1024)
            tl.store(_pointer(place, FLAT) + lanes, 0.0, mask=lanes < count)
            done += 1024
    if STATS:
        _total(squares, non_finite, scratch, stats)
