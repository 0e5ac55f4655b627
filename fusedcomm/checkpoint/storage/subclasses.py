"""Copies state that may hold tensor subclasses, such as the quantized moments of torchao.

A subclass that wraps other tensors may lack `clone`, and its `to(copy=True)` may share memory. So
it is taken apart and put together by the methods that torch.compile uses for that.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ...trees import tensors_in

_T = TypeVar("_T")


def is_wrapper(value: object) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def inner(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold its values: itself, unless it wraps others."""
    if not is_wrapper(tensor):
        return [tensor]
    held = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [each for part in tensors_in(held) for each in inner(part)]


def on_cpu(value: _T) -> _T:
    """A deep copy. Its tensors, also those in lists and dicts, are detached and on the CPU."""
    return _deep_copy(value, lambda tensor: tensor.detach().to("cpu", copy=True))


def cloned(value: _T) -> _T:
    """A deep copy, with each tensor on its own device."""
    return _deep_copy(value, lambda tensor: tensor.detach().clone())


def _deep_copy(value: _T, copy_plain: Callable[[torch.Tensor], torch.Tensor]) -> _T:
    def copy_tensor(tensor: Any) -> Any:
        if not is_wrapper(tensor):
            return copy_plain(tensor)
        names, context = tensor.__tensor_flatten__()
        held = {name: getattr(tensor, name) for name in names}
        copies = {
            n: copy_tensor(each) if torch.is_tensor(each) else each for n, each in held.items()
        }
        return type(tensor).__tensor_unflatten__(copies, context, tensor.shape, tensor.stride())

    return copy.deepcopy(value, {id(each): copy_tensor(each) for each in tensors_in([value])})
