"""Finds and replaces the tensors in a call's arguments, far more quickly than torch's pytrees."""

from collections.abc import Callable, Iterator
from typing import Any

import torch


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, (list, tuple, dict)) and item:
            yield from tensors_in(item)


def substitute(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([substitute(item, replace) for item in value])
    if type(value) is dict:
        return {key: substitute(item, replace) for key, item in value.items()}
    return value
