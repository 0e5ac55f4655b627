"""The kernels of the int8 and int4 wires. `formats.py` codes a block; `launch_codes.py` calls.

Every operation rounds once, to nearest, so `reference.py` gives the same bits. Note [Hints] of
`move.py` holds here too.
"""

import triton
import triton.language as tl

from . import codes as layout
from .formats import load_blocks, lost, spanned, store_blocks
from .move import strided_offsets, typed_pointer, word_bytes

_BLOCK = tl.constexpr(layout.BLOCK)
_TILE = tl.constexpr(layout.TILE)
_ENTRY = tl.constexpr(layout.ENTRY)
_LINE = tl.constexpr(layout.LINE)
_NARROW = tl.constexpr(2)  # Blocks at a time off the wide path: its 64-bit indices take registers.


@triton.jit
def _is_set(address: tl.tensor) -> tl.tensor:
    """A mask. Triton's interpreter would broadcast the bare comparison as an int64."""
    return tl.where(address != 0, True, False)


@triton.jit
def _code_blocks(
    in_tensor: tl.tensor,
    in_residual: tl.tensor,
    to_codes: tl.tensor,
    to_steps: tl.tensor,
    blocks: tl.tensor,
    elements: tl.tensor,
    real: tl.tensor,
    present: tl.tensor,
    kept: tl.tensor,
    scale: tl.tensor,
    ENCODE: tl.constexpr,
    ADD: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    """`elements` and `real` are masks. The tensor may not be `present`, nor a residual `kept`."""
    if ENCODE:
        values = tl.load(in_tensor, mask=elements & present, other=0.0).to(tl.float32)
        if ADD:
            values += tl.load(in_residual, mask=elements & kept, other=0.0)
        rounded = store_blocks(values, to_codes, to_steps, blocks, real, scale, BITS)
        if ADD:
            tl.store(in_residual, lost(values, rounded), mask=elements & kept)
    else:
        values = load_blocks(to_codes, to_steps, blocks, real, BITS)
        if ADD:
            values += tl.load(in_tensor, mask=elements).to(tl.float32)
        tl.store(in_tensor, values.to(in_tensor.dtype.element_ty), mask=elements)


@triton.jit(
    do_not_specialize=["buffer", "residuals", "scale_bits"],
    do_not_specialize_on_alignment=["table", "addresses"],
)
def code(
    table: tl.tensor,
    addresses: tl.tensor,
    buffer: tl.int64,
    residuals: tl.int64,  # Where their addresses begin among `addresses`.
    scale_bits: tl.int64,
    WORD: tl.constexpr,
    ENCODE: tl.constexpr,  # Or decode.
    ADD: tl.constexpr,  # The residuals, when it encodes. When it decodes, blocks to the tensors.
    BITS: tl.constexpr,
) -> None:
    entry = table + _ENTRY * tl.program_id(0).to(tl.int64)
    slot, position, start = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    count, steps_at = tl.load(entry + 3).to(tl.int32), tl.load(entry + 5)
    place = buffer.to(tl.int64) + tl.load(entry + 4)
    address = tl.load(addresses + slot)
    residual = tl.zeros((), tl.int64)
    if ENCODE and ADD:
        residual = tl.load(addresses + residuals + slot)
    present, kept = _is_set(address), _is_set(residual)
    TO_WORD: tl.constexpr = typed_pointer(address, WORD).dtype
    TO_FLOAT: tl.constexpr = tl.pointer_type(tl.float32)
    TO_CODE: tl.constexpr = tl.pointer_type(tl.int8)
    strides = table + tl.abs(position)
    ndim = tl.load(strides + 1).to(tl.int32)
    scale = scale_bits.to(tl.int32).to(tl.float32, bitcast=True)
    wanted = count if ENCODE else tl.where(present, count, 0)
    done = tl.zeros((), tl.int32)

    if steps_at < 0:
        while done < wanted:
            words = done + tl.arange(0, _NARROW * _BLOCK)
            exact = address.to(TO_WORD) + strided_offsets(start + words, strides, ndim)
            if ENCODE:
                floats = tl.load(exact, mask=(words < count) & present, other=0.0).to(tl.float32)
                tl.store(place.to(TO_FLOAT) + words, floats * scale, mask=words < count)
            else:
                floats = tl.load(place.to(TO_FLOAT) + words, mask=words < count)
                tl.store(exact, floats.to(TO_WORD.element_ty), mask=words < count)
            done += _NARROW * _BLOCK
    else:
        to_steps = (buffer.to(tl.int64) + steps_at).to(TO_CODE)
        first = tl.where(present, address + start * word_bytes(TO_WORD), 0)
        first_kept = tl.where(kept, residual + start * 4, 0)
        aligned = (position < 0) & ((first | first_kept | place) % 16 == 0)
        wide = tl.where(aligned, wanted // _BLOCK * _BLOCK, 0)
        done = wide
        while done < wanted:  # Before the wide part, so that the two share registers.
            few = done // _BLOCK + tl.arange(0, _NARROW)
            lanes = spanned(few, _BLOCK)
            _code_blocks(
                address.to(TO_WORD) + strided_offsets(start + lanes, strides, ndim),
                residual.to(TO_FLOAT) + start + lanes,
                place.to(TO_CODE), to_steps, few, lanes < count, few * _BLOCK < count,
                present, kept, scale, ENCODE, ADD, BITS,
            )  # fmt: skip
            done += _NARROW * _BLOCK
        if aligned:
            tile = tl.arange(0, _TILE)
            span = spanned(tile, _BLOCK)
            whole = tile * _BLOCK < wide
            _code_blocks(
                tl.multiple_of(first.to(TO_WORD), 16) + span,
                tl.multiple_of(first_kept.to(TO_FLOAT), 16) + span,
                tl.multiple_of(place.to(TO_CODE), 16), to_steps, tile, whole[:, None], whole,
                present, kept, scale, ENCODE, ADD, BITS,
            )  # fmt: skip


@triton.jit(do_not_specialize=["received", "own", "sums", "errors", "rows", "blocks", "lines"])
def recode(
    received: tl.int64,
    own: tl.int64,
    sums: tl.int64,
    errors: tl.int64,
    rows: tl.int64,
    blocks: tl.int64,
    lines: tl.int64,  # Of exact values. Counted so, the compiler can tell that rows are aligned.
    BITS: tl.constexpr,
    STEP_BYTES: tl.constexpr,  # Of one block.
) -> None:
    """Add up the rows. The first four are aligned addresses, and an output's may be zero."""
    TO_FLOAT: tl.constexpr = tl.pointer_type(tl.float32)
    TO_CODE: tl.constexpr = tl.pointer_type(tl.int8)
    received, own = received.to(tl.int64), own.to(tl.int64)
    sums, errors = sums.to(tl.int64), errors.to(tl.int64)
    coded, exact = blocks.to(tl.int64) * _BLOCK, lines.to(tl.int64) * (_LINE // 4)
    exact_at = blocks.to(tl.int64) * (_BLOCK * BITS // 8)
    steps_at = exact_at + 4 * exact
    nbytes = steps_at + (STEP_BYTES * blocks + _LINE - 1) // _LINE * _LINE
    tiles = (blocks + _TILE - 1) // _TILE
    program = tl.program_id(0).to(tl.int64)
    row = 1
    if program < tiles:
        tile = tl.arange(0, _TILE)
        span = spanned(tile, _BLOCK)
        real = tile < (blocks - program * _TILE).to(tl.int32)
        first = program * (_TILE * _BLOCK)
        first_code = program * (_TILE * _BLOCK * BITS // 8)
        first_step = steps_at + program * (_TILE * STEP_BYTES)
        total = _decoded(received + first_code, received + first_step, tile, real, BITS)
        while row < rows:
            source = received + row * nbytes
            total += _decoded(source + first_code, source + first_step, tile, real, BITS)
            row += 1
        if own != 0:
            to_codes = tl.multiple_of((own + first_code).to(TO_CODE), 16)
            to_steps, one = (own + first_step).to(TO_CODE), tl.full((), 1.0, tl.float32)
            rounded = store_blocks(total, to_codes, to_steps, tile, real, one, BITS)
            if errors != 0:
                in_errors = tl.multiple_of((errors + 4 * first).to(TO_FLOAT), 16) + span
                tl.store(in_errors, lost(total, rounded), mask=real[:, None])
            total = rounded
        if sums != 0:
            in_sums = tl.multiple_of((sums + 4 * first).to(TO_FLOAT), 16) + span
            tl.store(in_sums, total, mask=real[:, None])
    else:
        words = (program - tiles) * (_TILE * _BLOCK) + tl.arange(0, _TILE * _BLOCK)
        inside = words < exact
        floats = tl.load(
            tl.multiple_of((received + exact_at).to(TO_FLOAT), 16) + words, mask=inside
        )
        while row < rows:
            more = tl.multiple_of((received + row * nbytes + exact_at).to(TO_FLOAT), 16) + words
            floats += tl.load(more, mask=inside)
            row += 1
        if own != 0:
            tl.store(tl.multiple_of((own + exact_at).to(TO_FLOAT), 16) + words, floats, mask=inside)
        if sums != 0:
            in_exact = tl.multiple_of((sums + 4 * coded).to(TO_FLOAT), 16) + words
            tl.store(in_exact, floats, mask=inside)


@triton.jit
def _decoded(
    codes: tl.tensor, steps: tl.tensor, tile: tl.tensor, real: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    TO_CODE: tl.constexpr = tl.pointer_type(tl.int8)
    return load_blocks(tl.multiple_of(codes.to(TO_CODE), 16), steps.to(TO_CODE), tile, real, BITS)
