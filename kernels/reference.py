"""What the kernels compute, in plain torch. Slow; for checking them and the ATen path."""

import math
from collections.abc import Sequence

import torch

from .codes import CEILING, FLOOR, LARGEST_CODE, ZERO, Row
from .table import PADDING, Segment


def convert(values: torch.Tensor, dtype: torch.dtype, scale: float) -> torch.Tensor:
    if scale == 1.0:
        return values.to(dtype)
    if dtype.is_complex:
        parts = torch.view_as_real(values.resolve_conj())
        return torch.view_as_complex(convert(parts, dtype.to_real(), scale))
    wide = torch.float64 if torch.float64 in (values.dtype, dtype) else torch.float32
    return (values.to(wide) * scale).to(dtype)


def pack(
    segments: Sequence[Segment],
    tensors: Sequence[torch.Tensor | None],
    flat: torch.Tensor,
    scale: float = 1.0,
) -> None:
    for index, start, length, offset in segments:
        tensor = None if index == PADDING else tensors[index]
        target = flat[offset : offset + length]
        if tensor is None:
            target.view(torch.uint8).zero_()
        else:
            target.copy_(convert(tensor.reshape(-1)[start : start + length], flat.dtype, scale))


def unpack(
    segments: Sequence[Segment],
    tensors: Sequence[torch.Tensor | None],
    flat: torch.Tensor,
    scale: float = 1.0,
) -> None:
    for index, start, length, offset in segments:
        tensor = None if index == PADDING else tensors[index]
        if tensor is not None:
            values = tensor.reshape(-1).clone()
            source = flat[offset : offset + length]
            values[start : start + length] = convert(source, tensor.dtype, scale)
            tensor.copy_(values.view(tensor.shape))


def encode(row: Row, image: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """The rows of bytes for an image's rows. See Note [Images] and Note [Not finite]."""
    buffer = torch.zeros(len(image), row.nbytes, dtype=torch.uint8, device=image.device)
    for own, values in zip(buffer, image):
        codes, steps, exact = row.parts(own)
        quantize = _as_int8 if row.bits == 8 else _as_int4
        found = quantize(values[: row.coded].view(-1, row.group), scale)
        codes.copy_(found[0].view(codes.shape))
        steps.copy_(found[1].view(steps.shape))
        exact.copy_(values[row.coded :] * scale)
    return buffer


def decode(row: Row, buffer: torch.Tensor) -> torch.Tensor:
    images = []
    for codes, steps, exact in map(row.parts, buffer):
        if row.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4 & 15], 2) - ZERO
        values = codes.view(-1, row.group) * steps.view(-1, 1).float()
        images.append(torch.cat([values.view(-1), exact]))
    return torch.stack(images)


def lost(row: Row, image: torch.Tensor) -> torch.Tensor:
    """What the codes of an image leave out of it, if their scale is a power of two."""
    return (image - decode(row, encode(row, image))).nan_to_num(0.0, 0.0, 0.0)


def recode(row: Row, received: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of the rows, added in order, as one row of an image and as one of bytes."""
    first, *others = decode(row, received)
    total = sum(others, first)[None]
    return total, encode(row, total)


def _as_int8(groups: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    largest = _largest(groups)
    most = torch.full_like(largest, LARGEST_CODE)
    codes = torch.where(largest.isinf(), _signs(groups), (groups * (most / largest)).round())
    return codes, largest / most * scale


def _as_int4(groups: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    largest = _largest(groups)
    above = largest.isfinite() & (groups.amax(1, True) > (-groups).amax(1, True).clamp_min(FLOOR))
    steps = torch.where(above, -largest, largest) * (scale / ZERO)
    steps = (steps.view(torch.int32) >> 16 << 16).view(torch.float32)
    nearest = (groups * (torch.full_like(steps, scale) / steps)).round().clamp_max(ZERO - 1)
    stored = (torch.where(largest.isinf(), _signs(groups), nearest) + ZERO).to(torch.uint8)
    return (stored[:, ::2] + 16 * stored[:, 1::2]).view(torch.int8), steps


def _largest(groups: torch.Tensor) -> torch.Tensor:
    largest = groups.abs().amax(1, keepdim=True)
    return torch.where(largest.isfinite(), largest.clamp(FLOOR, CEILING), math.inf)


def _signs(groups: torch.Tensor) -> torch.Tensor:
    return torch.where(groups.isinf(), groups.sign(), 0.0)
