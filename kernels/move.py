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
def _copy(
    in_tensor: tl.tensor,
    in_flat: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    PACK: tl.constexpr,
    STATS: tl.constexpr,
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Move one tile. Returns the sum of squares of what was written, and 1 if any is not finite."""
    if PACK:
        source, target = in_tensor, in_flat
    else:
        source, target = in_flat, in_tensor
    values = _convert(tl.load(source, mask=mask), scale, target.dtype.element_ty, DIRECT)
    tl.store(target, values, mask=mask)
    squares = tl.zeros((), tl.float64)
    non_finite = tl.zeros((), tl.int32)
    if STATS:
        if values.dtype.is_fp64():
            wide = tl.where(mask, values, 0.0)
        else:
            wide = tl.where(mask, values.to(tl.float32), 0.0)
        squares = tl.sum(wide * wide).to(tl.float64)
        # Zero times an infinity is NaN. The sum of squares cannot tell: it may merely overflow.
        non_finite = (tl.sum(wide * 0.0) != 0.0).to(tl.int32)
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
    DIRECT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Move `count` words between word `start` of the tensor at `address` and address `flat`."""
    TO_WORD: tl.constexpr = _pointer(address, WORD).dtype
    TO_FLAT: tl.constexpr = _pointer(flat, FLAT).dtype
    WIDTH: tl.constexpr = TO_WORD.element_ty.primitive_bitwidth // 8
    FLAT_WIDTH: tl.constexpr = TO_FLAT.element_ty.primitive_bitwidth // 8
    VECTOR: tl.constexpr = 16 // (WIDTH if WIDTH < FLAT_WIDTH else FLAT_WIDTH)
    squares = tl.zeros((), tl.float64)
    non_finite = tl.zeros((), tl.int32)
    done = tl.zeros((), tl.int32)
    if ndim == 0:
        first = address + start * WIDTH
        if (first | flat) % 16 == 0:
            # These pointers are cast here and used nowhere else: a hint on a shared pointer
            # would reach the unaligned loop below and fault. A hint on the result of a call,
            # such as `_pointer`, is silently lost.
            done = count // VECTOR * VECTOR
            lanes = tl.arange(0, BLOCK)
            wide_tensor = tl.multiple_of(first.to(TO_WORD), 16) + lanes
            wide_flat = tl.multiple_of(flat.to(TO_FLAT), 16) + lanes
            squares, non_finite = _copy(
                wide_tensor, wide_flat, lanes < done, scale, PACK, STATS, DIRECT
            )
        while done < count:
            words = done + tl.arange(0, 2048)
            in_tensor = first.to(TO_WORD) + words
            in_flat = flat.to(TO_FLAT) + words
            more, bad = _copy(in_tensor, in_flat, words < count, scale, PACK, STATS, DIRECT)
            squares += more
            non_finite += bad
            done += 2048
    else:
        while done < count:  # Small tiles: 64-bit indices take many registers.
            tile = done + tl.arange(0, 512)
            scattered = address.to(TO_WORD) + _strided(start + tile, dims, ndim)
            in_order = flat.to(TO_FLAT) + tile
            more, bad = _copy(scattered, in_order, tile < count, scale, PACK, STATS, DIRECT)
            squares += more
            non_finite += bad
            done += 512
    return squares, non_finite


@triton.jit
def _total(squares: tl.tensor, non_finite: tl.tensor, scratch: tl.tensor, stats: tl.tensor) -> None:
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
    own = ((non_finite > 0).to(tl.int64) << 32) + 1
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
                        PACK, WORD, FLAT, STATS, BLOCK, DIRECT,
                    )  # fmt: skip
    elif PACK:  # Padding, or a tensor that is absent.
        done = 0
        while done < count:
            lanes = done + tl.arange(0, 1024)
            tl.store(_pointer(place, FLAT) + lanes, 0.0, mask=lanes < count)
            done += 1024
    if STATS:
        _total(squares, non_finite, scratch, stats)
