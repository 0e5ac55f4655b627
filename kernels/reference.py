"""What the kernels compute, in plain torch. Slow; for checking them and the ATen path."""

import math
from collections.abc import Sequence

import torch

from .codes import BLOCK, CEILING, FLOOR, LARGEST_CODE, Row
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
        blocks = values[: row.coded].view(-1, BLOCK)
        largest = blocks.abs().amax(1, keepdim=True)
        largest = torch.where(largest.isfinite(), largest.clamp(FLOOR, CEILING), math.inf)
        most = torch.full_like(largest, LARGEST_CODE)
        signs = torch.where(blocks.isinf(), blocks.sign(), 0.0)
        codes.copy_(torch.where(largest.isinf(), signs, (blocks * (most / largest)).round()))
        steps.copy_(largest / most * scale)
        exact.copy_(values[row.coded :] * scale)
    return buffer


def decode(row: Row, buffer: torch.Tensor) -> torch.Tensor:
    parts = map(row.parts, buffer)
    return torch.stack([torch.cat([(c * steps).view(-1), exact]) for c, steps, exact in parts])


def lost(row: Row, image: torch.Tensor) -> torch.Tensor:
    """What the codes of an image leave out of it."""
    return (image - decode(row, encode(row, image))).nan_to_num(0.0, 0.0, 0.0)


def recode(row: Row, received: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The sum of the rows, added in order, as one row of an image and as one of bytes."""
    first, *others = decode(row, received)
    total = sum(others, first)[None]
    return total, encode(row, total)
