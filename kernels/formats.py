"""How a kernel stores blocks as int8 or int4, and loads them. `codes.py` describes the formats.

Values come as one block to a row. `blocks` numbers those rows from where the pointers `to_codes`
and `to_steps` point, and `real` masks them.
"""

import struct

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from . import codes as layout

_BLOCK = tl.constexpr(layout.BLOCK)
_GROUP = tl.constexpr(layout.GROUP)
_GROUPS = tl.constexpr(layout.BLOCK // layout.GROUP)
_ZERO = tl.constexpr(layout.ZERO)
_LARGEST_CODE = tl.constexpr(layout.LARGEST_CODE)
_FLOOR_BITS = tl.constexpr(struct.unpack("i", struct.pack("f", layout.FLOOR))[0])
_CEILING_BITS = tl.constexpr(struct.unpack("i", struct.pack("f", layout.CEILING))[0])
_INFINITY_BITS = tl.constexpr(0x7F800000)
# Adding it rounds to an integer, which then stands in the low bits. A cast would truncate.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def store_blocks(
    values: tl.tensor,
    to_codes: tl.tensor,
    to_steps: tl.tensor,
    blocks: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Encode the values times `scale`. Returns the values as rounded, without that scale."""
    if BITS == 8:
        rounded = _store_int8(values, to_codes, to_steps, blocks, real, scale)
    else:
        rounded = _store_int4(values, to_codes, to_steps, blocks, real, scale)
    return rounded


@triton.jit
def load_blocks(
    to_codes: tl.tensor, to_steps: tl.tensor, blocks: tl.tensor, real: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    codes = tl.load(to_codes + spanned(blocks, _BLOCK * BITS // 8), mask=real[:, None])
    if BITS == 8:
        steps = tl.load(to_steps.to(tl.pointer_type(tl.float32)) + blocks, mask=real)
        values = _product(codes.to(tl.float32), steps[:, None])
    else:
        COUNT: tl.constexpr = blocks.shape[0]
        pairs = codes.to(tl.int32)
        groups = tl.join(pairs & 15, (pairs >> 4) & 15).reshape(COUNT, _GROUPS, _GROUP) - _ZERO
        in_steps = to_steps.to(tl.pointer_type(tl.int16)) + spanned(blocks, _GROUPS)
        halves = tl.load(in_steps, mask=real[:, None]).to(tl.int32)
        sizes = (halves << 16).to(tl.float32, bitcast=True)
        values = _product(groups.to(tl.float32), sizes[:, :, None]).reshape(COUNT, _BLOCK)
    return values


@triton.jit
def lost(values: tl.tensor, rounded: tl.tensor) -> tl.tensor:
    """What rounding has left out. In a group that is not finite, every difference is NaN."""
    difference = values - rounded
    return tl.where(difference == difference, difference, 0.0)


@triton.jit
def spanned(blocks: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The offsets of all elements of these blocks, if each has WIDTH."""
    return blocks[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _store_int8(
    values: tl.tensor,
    to_codes: tl.tensor,
    to_steps: tl.tensor,
    blocks: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    top = _bounded(tl.max(bits & 0x7FFFFFFF, 1))  # A maximum of floats would drop a NaN.
    largest = top.to(tl.float32, bitcast=True)
    most = tl.full(largest.shape, _LARGEST_CODE, tl.float32)
    scaled = _product(values, tl.div_rn(most, largest)[:, None])
    nearest = (scaled + _ROUNDER).to(tl.int32, bitcast=True)
    codes = tl.where((top < _INFINITY_BITS)[:, None], nearest, _signs(bits)).to(tl.int8)
    steps = tl.div_rn(largest, most)
    tl.store(to_codes + spanned(blocks, _BLOCK), codes, mask=real[:, None])
    tl.store(to_steps.to(tl.pointer_type(tl.float32)) + blocks, steps * scale, mask=real)
    return _product(codes.to(tl.float32), steps[:, None])


@triton.jit
def _store_int4(
    values: tl.tensor,
    to_codes: tl.tensor,
    to_steps: tl.tensor,
    blocks: tl.tensor,
    real: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    COUNT: tl.constexpr = blocks.shape[0]
    groups = values.reshape(COUNT, _GROUPS, _GROUP)
    bits = groups.to(tl.uint32, bitcast=True)
    peak = tl.max((bits << 1) | (bits >> 31), 2)  # With the sign last, one maximum finds both.
    top = _bounded((peak >> 1).to(tl.int32))
    finite = top < _INFINITY_BITS
    above = ((peak & 1) == 0) & (top > _FLOOR_BITS) & finite
    largest = top.to(tl.float32, bitcast=True)
    steps = largest * tl.where(above, scale * (-1.0 / _ZERO), scale * (1.0 / _ZERO))
    halves = steps.to(tl.int32, bitcast=True) >> 16
    steps = (halves << 16).to(tl.float32, bitcast=True)
    scales = tl.full(steps.shape, 1.0, tl.float32) * scale
    nearest = _product(groups, tl.div_rn(scales, steps)[:, :, None]) + _ROUNDER
    codes = tl.minimum(nearest.to(tl.int32, bitcast=True).to(tl.int8).to(tl.int32), _ZERO - 1)
    codes = tl.where(finite[:, :, None], codes, _signs(bits.to(tl.int32, bitcast=True)))
    low, high = tl.split((codes + _ZERO).reshape(COUNT, _BLOCK // 2, 2))
    pairs = (low | (high << 4)).to(tl.int8)
    tl.store(to_codes + spanned(blocks, _BLOCK // 2), pairs, mask=real[:, None])
    in_steps = to_steps.to(tl.pointer_type(tl.int16)) + spanned(blocks, _GROUPS)
    tl.store(in_steps, halves.to(tl.int16), mask=real[:, None])
    rounded = _product(codes.to(tl.float32), tl.div_rn(steps, scales)[:, :, None])
    return rounded.reshape(COUNT, _BLOCK)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Rounded before anything is added to it.

    From sm_100 on, the compiler multiplies and adds floats in pairs. CUDA 12.9's assembler, which
    Triton 3.6 has, fuses those even when told not to. It leaves a single product alone.
    """
    if cuda_capability_geq(10, 0):
        product = tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [left, right], tl.float32, is_pure=True, pack=1
        )
    else:
        product = left * right
    return product


@triton.jit
def _bounded(top: tl.tensor) -> tl.tensor:
    """What a group's largest size counts as, in a float's bits. See Note [Not finite]."""
    bounded = tl.minimum(tl.maximum(top, _FLOOR_BITS), _CEILING_BITS)
    return tl.where(top < _INFINITY_BITS, bounded, _INFINITY_BITS)


@triton.jit
def _signs(bits: tl.tensor) -> tl.tensor:
    """The codes of a group that is not finite."""
    return tl.where((bits & 0x7FFFFFFF) == _INFINITY_BITS, (bits >> 31) | 1, 0)
