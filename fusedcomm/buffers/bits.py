"""Tensors seen as their bits, to compare or add them up exactly whatever their dtype."""

import torch

SAME_SIZED_INTEGER = {
    1: torch.int8,
    2: torch.int16,
    4: torch.int32,
    8: torch.int64,
    16: torch.int64,
}
"""By the size of an element in bytes. Sixteen bytes are seen as two integers."""


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """The wrapping sum of its bits, which is exact in any order and so in any layout."""
    values = tensor.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    bits = values.view(SAME_SIZED_INTEGER[values.itemsize])
    return bits.sum(dtype=bits.dtype)
