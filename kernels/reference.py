"""What the kernel computes, in plain torch. Slow; for checking it and the ATen path."""

from collections.abc import Sequence

import torch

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
