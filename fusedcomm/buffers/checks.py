"""Turns what users pass into lists of tensors, and refuses what cannot be moved."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from .. import _torch
from ..errors import InputError
from .overlap import overlapping_pairs, overlaps_itself, same_view

Tensors: TypeAlias = torch.Tensor | Iterable[torch.Tensor] | Mapping[Any, torch.Tensor]
Keys: TypeAlias = Sequence[Any] | None
Strides: TypeAlias = tuple[tuple[int, ...], ...]

PLAIN = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_FORMS_KEPT = 4


class Checked(NamedTuple):
    """What a caller has already found out about tensors, none of which is None."""

    strides: Strides | None
    addresses: list[int]


def as_list(tensors: Tensors) -> tuple[list[torch.Tensor], Keys]:
    """The tensors in order, and their keys if they came in a mapping."""
    if type(tensors) is list:
        return tensors, None
    if isinstance(tensors, torch.Tensor):
        return [tensors], None
    if isinstance(tensors, Mapping):
        return list(tensors.values()), list(tensors)
    if not isinstance(tensors, Iterable):
        raise InputError(
            f"expected a tensor, or an iterable or dict of tensors, got {type(tensors).__name__}"
        )
    return list(tensors), None


def label(index: int, keys: Keys) -> str:
    return f"tensor {index if keys is None else repr(keys[index])}"


def flaw(tensor: object, *, written: bool) -> str | None:
    """Why this is not ordinary memory that we can read, or write; None if it is."""
    if not isinstance(tensor, torch.Tensor):
        return f"expected a tensor, got {'None' if tensor is None else type(tensor).__name__}"
    if type(tensor) not in PLAIN and type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        return f"expected a tensor with memory of its own, got a {type(tensor).__name__}"
    if tensor.layout is not torch.strided:
        return f"expected a dense tensor, got layout {tensor.layout}"
    if tensor.is_nested or tensor.is_quantized:
        return f"expected a dense tensor, got a {'nested' if tensor.is_nested else 'quantized'} one"
    if tensor.is_meta:
        return "expected a tensor with data, got one on the meta device"
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return "expected a tensor with memory of its own, got a wrapper, as in torch.func"
    if is_freed(tensor, address):
        return "expected a tensor with data, got one whose storage was freed"
    if written and overlaps_itself(tensor):
        return (
            "expected a tensor that can be written, got one that overlaps itself "
            f"(shape {tuple(tensor.shape)}, strides {tensor.stride()}); clone it first"
        )
    return None


def is_freed(tensor: torch.Tensor, address: int) -> bool:
    """Whether its storage was resized to nothing, which leaves a view at its offset from zero."""
    return address == tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def check_each(tensors: Sequence[torch.Tensor], keys: Keys, *, written: bool) -> None:
    for index, tensor in enumerate(tensors):
        if problem := flaw(tensor, written=written):
            raise InputError(f"{label(index, keys)}: {problem}")


def check_one_device(tensors: Sequence[torch.Tensor], keys: Keys, device: torch.device) -> None:
    for index, tensor in enumerate(tensors):
        if tensor.device != device:
            raise InputError(f"{label(index, keys)}: expected device {device}, got {tensor.device}")


def without_repeats(tensors: list[torch.Tensor], keys: Keys) -> list[torch.Tensor]:
    """Drop later mentions of one tensor, such as a tied weight, and refuse any other overlap."""
    repeats = set()
    for first, second in overlapping_pairs(tensors):
        if not same_view(tensors[first], tensors[second]):
            raise InputError(
                f"{label(second, keys)}: expected memory of its own, "
                f"got memory that overlaps {label(first, keys)}"
            )
        repeats.add(second)
    if not repeats:
        return tensors
    return [tensor for index, tensor in enumerate(tensors) if index not in repeats]


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the values differ from the memory, by a pending conjugation or negation."""
    return tensor.is_conj() or tensor.is_neg()


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test that `*others` are like these in all but their addresses and values.

    It may say no to tensors that are alike. The caller then checks them one by one. torch.compile's
    guard compares type, dtype, device, layout, shape and strides at a tenth of Python's cost.
    """
    check, count = guard(tensors), len(tensors)
    return lambda *others: len(others) == count and check(*others)


def guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """As `matcher`, but a third quicker, for a caller that has compared the counts."""
    return _torch.tensor_guard(tensors)


class Signature:
    """The shapes, dtypes and device that a buffer was made for."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.shapes = [tensor.shape for tensor in tensors]
        self.dtypes = [tensor.dtype for tensor in tensors]
        self.device = tensors[0].device
        self._passed: list[tuple[Callable[..., bool], bool, Strides | None]] = []

    def check(self, tensors: list[torch.Tensor], keys: Keys, *, written: bool) -> Strides | None:
        """Raise unless the tensors fit. Returns their strides, or None if one of them is lazy."""
        if len(tensors) != len(self.shapes):
            raise InputError(f"expected {len(self.shapes)} tensors, got {len(tensors)}")
        for matches, writable, strides in self._passed:
            if (writable or not written) and matches(*tensors):
                return strides
        check_each(tensors, keys, written=written)
        check_one_device(tensors, keys, self.device)
        for index, (tensor, shape, dtype) in enumerate(zip(tensors, self.shapes, self.dtypes)):
            if tensor.shape != shape:
                raise InputError(
                    f"{label(index, keys)}: expected shape {tuple(shape)}, "
                    f"got {tuple(tensor.shape)}"
                )
            if tensor.dtype != dtype:
                raise InputError(f"{label(index, keys)}: expected {dtype}, got {tensor.dtype}")
        strides = strides_of(tensors)
        # Equal strides are one object, so that callers can tell them by identity.
        strides = next((known for *_, known in self._passed if known == strides), strides)
        self._passed = [(guard(tensors), written, strides), *self._passed[: _FORMS_KEPT - 1]]
        return strides


def strides_of(tensors: Sequence[torch.Tensor | None]) -> Strides | None:
    """The strides that the kernel is to follow, or None if it cannot read one of the tensors."""
    if any(tensor is not None and is_lazy(tensor) for tensor in tensors):
        return None
    return tuple(() if tensor is None else tensor.stride() for tensor in tensors)
