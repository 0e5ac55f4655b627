"""Blocks to int8 or int4 and back, in torch's own operators and with the bits of the kernels.

`kernels/codes.py` describes the formats. Every tensor here has one block to a row.
"""

import math

import torch

from ...kernels.codes import BLOCK, CEILING, FLOOR, GROUP, LARGEST_CODE, ZERO

Tensor = torch.Tensor
_ROUNDER = 1.5 * 2**23  # Unlike `round`, it leaves no negative zero.


def quantize(
    values: Tensor,
    codes: Tensor,
    steps: Tensor,
    spare: Tensor,
    scale: float = 1.0,
    rounded: Tensor | None = None,
) -> None:
    """Encode the values times `scale`. `rounded`, which may be `spare`, gets them without it."""
    as_codes = _as_int8 if codes.shape[1] == BLOCK else _as_int4
    sizes = as_codes(values, codes, steps, spare, scale)
    if rounded is not None:
        torch.mul(spare.view(len(sizes), -1), sizes, out=rounded.view(len(sizes), -1))


def dequantize(codes: Tensor, steps: Tensor, out: Tensor) -> Tensor:
    if codes.shape[1] == BLOCK:
        return out.copy_(codes).mul_(steps)
    pairs = codes.view(torch.uint8).to(torch.int16)
    pairs.bitwise_or_(pairs * 16).bitwise_and_(0x0F0F)  # Each code has a byte of its own now.
    out.copy_(pairs.view(torch.int8).sub_(ZERO)).view(-1, GROUP).mul_(steps.view(-1, 1).float())
    return out


def lose(values: Tensor, rounded: Tensor, out: Tensor) -> None:
    """A group that is not finite has NaN in every difference, and leaves nothing."""
    torch.sub(values, rounded, out=out).nan_to_num_(0.0, 0.0, 0.0)


def _as_int8(values: Tensor, codes: Tensor, steps: Tensor, spare: Tensor, scale: float) -> Tensor:
    """Leaves the codes in `spare` as floats, and returns the steps without the scale."""
    largest, ordinary = _bounded(torch.abs(values, out=spare).amax(1, keepdim=True))
    # A number on either side of a division would become a product with a reciprocal.
    most = torch.full_like(largest, LARGEST_CODE)
    torch.mul(values, most / largest, out=spare).add_(_ROUNDER).sub_(_ROUNDER)
    if not ordinary:
        _keep_infinities(values, largest, spare)
    codes.copy_(spare)
    torch.mul(largest.div_(most), scale, out=steps)
    return largest


def _as_int4(values: Tensor, codes: Tensor, steps: Tensor, spare: Tensor, scale: float) -> Tensor:
    """As `_as_int8`."""
    groups, nearest = values.view(-1, GROUP), spare.view(-1, GROUP)
    above, below = groups.amax(1, True), groups.amin(1, True).neg_().clamp_min_(FLOOR)
    largest, ordinary = _bounded(torch.maximum(above, below))
    sizes = largest.copysign(below.sub_(above))
    if not ordinary:
        sizes = sizes.where(largest.isfinite(), math.inf)
    sizes.mul_(scale / ZERO).view(torch.int32).bitwise_and_(-1 << 16)
    steps.view(-1, 1).copy_(sizes)
    scales = torch.full_like(sizes, scale)
    torch.mul(groups, scales / sizes, out=nearest).add_(_ROUNDER).sub_(_ROUNDER)
    nearest.clamp_max_(ZERO - 1)
    if not ordinary:
        _keep_infinities(groups, largest, nearest)
    pairs = spare.to(torch.int8).add_(ZERO).view(torch.int16)
    codes.copy_(pairs.bitwise_or_(pairs >> 4))  # The cast keeps the low byte.
    return sizes.div_(scales)


def _bounded(largest: Tensor) -> tuple[Tensor, bool]:
    """What each group's largest size counts as, and whether all are known to be ordinary."""
    largest.clamp_min_(FLOOR)
    if largest.is_cpu and float(largest.max()) <= CEILING:  # A GPU is not waited for.
        return largest, True
    return largest.clamp_max(CEILING).where(largest.isfinite(), math.inf), False


def _keep_infinities(groups: Tensor, largest: Tensor, codes: Tensor) -> None:
    """See Note [Not finite]."""
    torch.where(largest.isinf(), groups.sign().where(groups.isinf(), 0.0), codes, out=codes)
