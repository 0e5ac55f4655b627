"""Checks, before a kernel trusts them, that the program's tensors still match their parameters."""

from collections.abc import Callable

import torch

from ...buffers import checks
from ...buffers.placement import LOW_ADDRESS
from ...errors import FusedCommError
from .param import Param


class Placeholder:
    """A mixin for a tensor without memory, which the program may assign to a `.grad`."""

    def resolve(self) -> torch.Tensor:
        """The tensor that it stands for."""
        raise NotImplementedError


class TensorGuard:
    """Checks that tensors are like their parameters, in one call unless something has changed."""

    def __init__(self, params: list[Param]) -> None:
        self._params = params
        self._matches: Callable[..., bool] | None = None
        self._strides: checks.Strides | None = None

    def check(self, tensors: list[torch.Tensor | None]) -> checks.Checked | None:
        """Any beyond the parameters' own are trusted. Returns None if one is missing or freed."""
        present = [each for each in tensors if each is not None]
        complete = len(present) == len(tensors)
        if not (complete and self._matches is not None and self._matches(*present)):
            for at, (param, tensor) in enumerate(zip(self._params, tensors)):
                if tensor is not None:
                    if isinstance(tensor, Placeholder):
                        tensors[at] = tensor = tensor.resolve()
                    check_unchanged(param, tensor)
            present = [each for each in tensors if each is not None]
            if not complete:
                return None
            self._matches, self._strides = checks.guard(present), checks.strides_of(present)
        addresses = list(map(torch.Tensor.data_ptr, present))
        if min(addresses) < LOW_ADDRESS and any(map(checks.is_freed, present, addresses)):
            return None
        return checks.Checked(self._strides, addresses)


def check_unchanged(param: Param, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> None:
    """`tensor` is the parameter, or its gradient."""
    if tensor.layout is not torch.strided:
        raise FusedCommError(
            f"the gradient of {param.name!r} is sparse. As under DDP, only that of an nn.Embedding "
            "or nn.EmbeddingBag with sparse=True may be."
        )
    expected = dtype or param.dtype, param.device, param.shape
    if (tensor.dtype, tensor.device, tensor.shape) != expected:
        raise FusedCommError(
            f"{param.name!r} has changed its dtype, device or shape. Move, cast and resize the "
            "model before fc.parallelize, or after fc.release."
        )
