"""Keeps `model.to` and the like away from the facades of DTensors.

torch converts a DTensor by swapping it for another, and a facade cannot be swapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import _torch
from ...errors import InputError
from .. import attach
from ..facades.dtensors import ParameterFacade


def guard_conversions(model: nn.Module) -> list[Callable[[], None]]:
    """Returns what undoes that."""
    return [
        attach.override(module, _torch.CONVERT, functools.partial(_convert, name, module))
        for name, module in model.named_modules()
        if _facades(module)
    ]


def _facades(module: nn.Module) -> dict[str, Any]:
    own = _torch.own_parameters(module)
    return {key: each for key, each in own.items() if type(each) is ParameterFacade}


def _convert(
    name: str, module: nn.Module, original: Callable[..., Any], fn: Any, *args: Any, **kwargs: Any
) -> Any:
    facades = _facades(module)
    for key, facade in facades.items():
        if fn(sample := torch.empty(0, dtype=facade.dtype, device=facade.device)) is not sample:
            raise InputError(
                f"parameter {f'{name}.{key}'.lstrip('.')!r} is a DTensor, which cannot be moved or "
                "cast after fc.parallelize. Do that before, or call fc.release(model) first."
            )
    own = _torch.own_parameters(module)
    own.update(dict.fromkeys(facades))
    try:
        return original(fn, *args, **kwargs)
    finally:
        own.update(facades)
