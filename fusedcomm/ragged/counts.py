"""fc.ragged.offsets: where each part begins, when parts are dealt out to the ranks cyclically."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from ..errors import InputError, MismatchError
from ..transport.peers import Group, by_value
from . import forms
from .call import Call
from .collectives import all_gather_in

_LARGEST = 2**63 - 1


def offsets(
    counts: Iterable[int] | npt.NDArray[Any] | torch.Tensor | int,
    *,
    group: Group = None,
    cumulative: bool = True,
) -> torch.Tensor:
    """Prefix sums, from 0, of all ranks' counts. Part i of rank r is part `i * world + r`.

    With `cumulative=False`, the counts themselves in that order. The result is int64, on the device
    of `counts` if that is a tensor.
    """
    with Call("fc.ragged.offsets", group) as call:
        with call.checking():
            own = torch.from_numpy(_checked(counts))
        everyone = all_gather_in(call, own)
    lengths = [len(each) for each in everyone]
    if len(set(lengths)) > 1:
        difference = by_value(lengths, call.ranks)
        raise MismatchError(f"the ranks differ: the number of counts is {difference}")
    result = torch.stack(everyone, dim=1).view(-1)
    if cumulative:
        result = torch.cat([result.new_zeros(1), result.cumsum(0)])
        if result.min() < 0:  # No count is negative, so the first sum to overflow is.
            raise InputError("counts: their sum over the ranks does not fit in int64")
    return result.to(counts.device) if isinstance(counts, torch.Tensor) else result


def _checked(counts: Any) -> npt.NDArray[np.int64]:
    if isinstance(counts, torch.Tensor):
        counts = forms.checked(counts, "counts").cpu()
        if counts.is_floating_point() or counts.is_complex():  # numpy lacks some of them.
            if counts.numel():
                raise InputError(f"counts: expected integers, got {counts.dtype}")
            counts = counts.long()
        counts = counts.numpy()
    if isinstance(counts, np.ndarray) and counts.dtype != object:
        array = np.atleast_1d(counts)
        if array.ndim > 1:
            raise InputError(f"counts: expected one dimension, got shape {array.shape}")
        if array.size and array.dtype.kind not in "iu":
            raise InputError(f"counts: expected integers, got {array.dtype}")
    elif isinstance(counts, (str, bytes, dict, set, frozenset)):
        raise InputError(f"counts: expected a list, array or tensor, got {type(counts).__name__}")
    else:
        items = counts if isinstance(counts, Iterable) else [counts]
        array = np.array([_integer(item, index) for index, item in enumerate(items)], dtype=object)
    if array.size and not 0 <= int(array.min()) <= int(array.max()) <= _LARGEST:
        index = next(i for i, count in enumerate(array.tolist()) if not 0 <= count <= _LARGEST)
        raise InputError(f"count {index}: expected 0 to 2**63 - 1, got {array[index]}")
    return array.astype(np.int64, order="C")


def _integer(item: Any, index: int) -> int:
    try:
        if not isinstance(item, bool):
            return operator.index(item)
    except TypeError:
        pass
    raise InputError(f"count {index}: expected an integer, got {item!r}")
