"""Whether tensors share memory with themselves or each other. The answers are exact."""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch


def extent_bytes(tensor: torch.Tensor) -> int:
    """The distance from a tensor's first byte to the one after its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize


def overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            break
        reach += (size - 1) * stride
    else:
        return False
    # Two indices of one address differ first in some dimension; shift both to start there at 0.
    array = _outline(tensor)
    for _ in range(tensor.dim()):
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.device == other.device and bool(np.shares_memory(_outline(one), _outline(other)))


def same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the two have the same elements in the same row-major order."""
    if (one.data_ptr(), one.dtype, one.numel()) != (other.data_ptr(), other.dtype, other.numel()):
        return False
    if one.is_contiguous() and other.is_contiguous():
        return True
    return one.shape == other.shape and one.stride() == other.stride()


def overlapping_pairs(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, int]]:
    """The indices, lower first, of every two tensors that share a byte."""
    reaching: list[tuple[int, int]] = []
    furthest = 0
    for address, index in sorted(zip(map(torch.Tensor.data_ptr, tensors), range(len(tensors)))):
        tensor = tensors[index]
        if address >= furthest:
            reaching.clear()
        else:
            reaching = [(end, other) for end, other in reaching if end > address]
            for _, other in reaching:
                if share_memory(tensor, tensors[other]):
                    yield min(index, other), max(index, other)
        end = address + extent_bytes(tensor)
        reaching.append((end, index))
        furthest = max(furthest, end)


def _outline(tensor: torch.Tensor) -> npt.NDArray[Any]:
    """An array at the tensor's addresses, for numpy's overlap solver. It must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() or 1, True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
