"""Seeded tensors that every rank can rebuild for every other rank, to know the right result."""

import functools
import math
from collections.abc import Mapping

import torch

LAYOUTS = ("plain", "transposed", "sliced", "offset")


def values(seed, rank, shape, dtype=torch.float32):
    """Small whole numbers, so that sums are exact in any order and any dtype."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    numbers = torch.randint(0, 2 if dtype == torch.bool else 4, shape, generator=generator)
    return (numbers * (1 + 1j) if dtype.is_complex else numbers).to(dtype)


def laid_out(tensor, layout):
    """The same values with other strides."""
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "sliced" and tensor.dim():
        wide = tensor.new_empty(*tensor.shape, 2)
        return wide[..., 0].copy_(tensor)
    if layout == "offset":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    return tensor


def reduced(parts, op):
    dtype = parts[0].dtype
    wide = [part.to(torch.complex128 if dtype.is_complex else torch.float64) for part in parts]
    combine = {"min": torch.minimum, "max": torch.maximum}.get(op, torch.add)
    total = functools.reduce(combine, wide)
    return (total / len(parts) if op == "avg" else total).to(dtype)


def assert_same(actual, expected, op="sum"):
    """Exact, except that an average over three ranks must round."""
    assert actual.dtype == expected.dtype
    if op == "avg":
        torch.testing.assert_close(actual, expected)
    else:
        wide = torch.complex128 if actual.is_complex() else torch.float64
        torch.testing.assert_close(actual.to(wide), expected.to(wide), rtol=0, atol=0)


def assert_finite(value, where):
    """Of every number in nested lists and dicts. `assert_close` takes inf for equal to inf."""
    if isinstance(value, (Mapping, list, tuple)):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            assert_finite(each, f"{where}[{key!r}]")
    elif torch.is_tensor(value):
        assert value.to_dense().isfinite().all(), f"{where} is not finite"
    elif isinstance(value, float):
        assert math.isfinite(value), f"{where} is not finite"
